"""Expand an experiment's shared settings, presets and grid into its modes."""

from collections.abc import Iterator, Sequence
from itertools import product

from pydantic import ConfigDict

from rrlab.config.base import Settings
from rrlab.config.engine_args import parse_flags
from rrlab.config.modes import PartialMode
from rrlab.config.presets import (
    PRESETS,
    ModeFields,
    apply_speculation_presets,
    get_output_signature,
    merge_layers,
    resolve_preset,
)
from rrlab.config.speculation import list_lossy_speculation

MAX_MODES = 256


class RawModeConfig(Settings):
    """The keys of an experiment file that define its modes, before expansion."""

    model_config = ConfigDict(extra="ignore")

    model: str = ""
    baseline: str | None = None
    checkpoints: dict[str, str] = {}
    shared: PartialMode = PartialMode()
    grid: dict[str, dict[str, PartialMode]] = {}
    modes: dict[str, PartialMode] = {}

    def expand_modes(self) -> dict[str, ModeFields]:
        """Return the merged fields of each mode by name: the grid's modes, then those under [modes].

        Raises:
            ValueError: If a preset is invalid, a name occurs twice, or there are more than `MAX_MODES`.
        """
        shared = self._apply_presets(self.shared)
        modes = self._expand_grid(shared)
        for name, partial_mode in self.modes.items():
            # Launch settings in [shared] do not apply to a server that is already running.
            inherited = {} if partial_mode.url and shared.get("engine") else shared
            modes[name] = merge_layers(inherited, self._apply_presets(partial_mode))
        if len(modes) > MAX_MODES:
            raise ValueError(f"modes: defines {len(modes):,} modes, and the limit is {MAX_MODES}")
        self._mark_lossless_modes(modes, shared)
        for name, fields in modes.items():
            try:
                modes[name] = apply_speculation_presets(fields)
            except ValueError as error:
                raise ValueError(f"mode {name!r}: {error}") from error
        return modes

    def _apply_presets(self, partial_mode: PartialMode) -> ModeFields:
        preset_layers = [resolve_preset(name, self.checkpoints) for name in partial_mode.preset]
        explicit_fields = partial_mode.model_dump(exclude_unset=True)
        return merge_layers(*preset_layers, explicit_fields, {"lossless": partial_mode.lossless})

    def _expand_grid(self, shared: ModeFields) -> dict[str, ModeFields]:
        modes: dict[str, ModeFields] = {}
        url_levels: dict[str, tuple[str, PartialMode]] = {}
        for levels in self._iterate_level_combinations():
            name, fields = self._build_grid_mode(levels, shared)
            if name in modes or name in self.modes:
                raise ValueError(f"grid: defines the mode {name!r} twice; rename a level or the mode")
            if len(modes) == MAX_MODES:
                raise ValueError(f"grid: defines more than {MAX_MODES} modes; remove an axis or some levels")
            modes[name] = fields
            for level_name, level in levels:
                if level.url:
                    url_levels[name] = level_name, level
        self._mark_lossy_urls(modes, url_levels, shared)
        return modes

    def _mark_lossy_urls(
        self, modes: dict[str, ModeFields], url_levels: dict[str, tuple[str, PartialMode]], shared: ModeFields
    ) -> None:
        """Add to "lossy_parts" each level that names a server other than the baseline's, and is not lossless.

        Args:
            modes: The grid's modes, which are modified.
            url_levels: By mode name, the named level that sets the mode's `url`.
            shared: The [shared] table.
        """
        baseline_url = modes.get(str(self.baseline), shared).get("url")
        for name, (level_name, level) in url_levels.items():
            lossy_parts = modes[name]["lossy_parts"]
            if level.url != baseline_url and not level.lossless and level_name not in lossy_parts:
                lossy_parts.append(level_name)

    def _iterate_level_combinations(self) -> Iterator[Sequence[tuple[str, PartialMode]]]:
        """Yield each combination of one named level per axis."""
        if self.grid:
            yield from product(*(axis.items() for axis in self.grid.values()))

    def _build_grid_mode(self, levels: Sequence[tuple[str, PartialMode]], shared: ModeFields) -> tuple[str, ModeFields]:
        """Return the name and fields of the mode that combines `levels`.

        An empty level changes no setting, and appears in the name only if it is on the first axis.
        """
        layers = {name: self._apply_presets(level) for name, level in levels if level.model_fields_set}
        shared_signature = get_output_signature(shared, "")
        name_parts = []
        lossy_parts = []
        for axis_index, (name, level) in enumerate(levels):
            if name in layers or axis_index == 0:
                name_parts.append(name)
            signature = get_output_signature(merge_layers(shared, layers.get(name, {})), "")
            if not level.lossless and signature != shared_signature:
                lossy_parts.append(name)
        claims = [flag for layer in layers.values() for flag in parse_flags(layer.get("args", []))]
        fields = merge_layers(shared, *layers.values(), {"lossy_parts": lossy_parts, "claims": claims})
        return "+".join(name_parts), fields

    def _mark_lossless_modes(self, modes: dict[str, ModeFields], shared: ModeFields) -> None:
        """Set "lossless", relative to the baseline, on grid modes and on preset modes that do not set it."""
        baseline = modes.get(str(self.baseline), {})
        baseline_signature = get_output_signature(baseline, self.model)
        is_baseline_a_grid_mode = self.baseline in modes and self.baseline not in self.modes
        is_baseline_on_grid = is_baseline_a_grid_mode or get_output_signature(shared, self.model) == baseline_signature
        for name, fields in modes.items():
            partial_mode = self.modes.get(name)
            if partial_mode is None:
                fields["lossless"] = is_baseline_on_grid and fields["lossy_parts"] == baseline.get("lossy_parts", [])
            elif partial_mode.preset and "lossless" not in partial_mode.model_fields_set:
                is_lossless = get_output_signature(fields, self.model) == baseline_signature
                # The presets that modify speculation are applied later, and change the outputs of lossy speculation.
                edits_speculation = any(PRESETS[preset].edit_args for preset in partial_mode.preset)
                fields["lossless"] = is_lossless and not (
                    edits_speculation and list_lossy_speculation(fields.get("args", []))
                )
