"""Format a calibrated profile for the console."""

from rrlab.capacity.profile import OPTIONAL_COEFFICIENTS, Profile
from rrlab.report.console import print_lines
from rrlab.storage.readers import PathLike


def print_calibration(profile: Profile, out: PathLike, has_kv_tokens_option: bool) -> None:
    """Print the coefficients and errors of the profile at `out`, and its KV capacity unless the user gave that."""
    print_lines(
        f"{out}: a step takes {profile.step_ms:.3g} ms, plus {profile.prefill_token_ms:.3g} for each prefill token, "
        f"{profile.decode_seq_ms:.3g} for each decoding sequence and {profile.context_token_ms:.3g} for each token of "
        "context."
    )
    optional_terms = [
        f"{name} {getattr(profile, name):.3g}" for name in OPTIONAL_COEFFICIENTS if getattr(profile, name) > 0
    ]
    if optional_terms:
        print_lines(f"Its further terms are {', '.join(optional_terms)}.")
    calibration = profile.calibration
    if calibration is not None:
        print_lines(
            f"Simulated against the log's {calibration.requests:,} requests, mean latency is off by "
            f"{calibration.mean_error:+.1%}, p95 by {calibration.p95_error:+.1%}, and the median request by "
            f"{calibration.request_error:.1%}."
        )
    if has_kv_tokens_option:
        return
    if profile.kv_tokens:
        print_lines(f"The KV cache seems to hold {profile.kv_tokens:,} tokens. Give --kv-tokens to be sure.")
    else:
        print_lines("The KV cache is taken to be unlimited. Give --kv-tokens to be sure.")
