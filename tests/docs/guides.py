"""Follow each guide as a reader would. `python -m tests.docs.guides [NAME...]` rewrites the outputs that they show."""

import json
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from rrlab.engines.process import find_free_port
from tests.docs.transcript import CommandResult, Session, write_outputs
from tests.fake_server import make_answer_events, start_fake_server
from tests.support import ROOT

DOCS_DIRECTORY = ROOT / "docs"


def download_explorer_table(directory: Path) -> None:
    """Write the file that the report's download button gives for the tuned rule table with a threshold of 400."""
    report = (directory / "tuned/report.html").read_text()
    page = json.loads(re.search(r'application/json">(.*?)</script>', report)[1])
    table = page["presets"][1]["table"]
    table["rules"][0]["when"]["prompt_tokens"]["max"] = 400
    (directory / "rule-table.json").write_text(json.dumps(page["fileHeader"] | table | page["fileFooter"]))


def write_requests(directory: Path, tasks: list[str]) -> None:
    requests = [{"prompt": f"{index} {task}", "task": task, "max_tokens": 5} for index, task in enumerate(tasks)]
    (directory / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))


def start_server(exit_stack: ExitStack, fast_task: str) -> int:
    """Start a server that answers `fast_task` eight times as fast as other tasks, and return its port."""

    def respond(body):
        delay_s = 0.01 if fast_task in str(body["messages"]) else 0.08
        return [delay_s, *make_answer_events("x")]

    return exit_stack.enter_context(start_fake_server(respond)).server_port


def run_bundled_guides(session: Session) -> list[CommandResult]:
    """Run the quickstart, and then the ablation guide, which reads the quickstart's results."""
    return [
        *session.run_page(DOCS_DIRECTORY / "quickstart.md"),
        *session.run_page(DOCS_DIRECTORY / "guide-ablation.md"),
    ]


def run_thresholds_guide(session: Session) -> list[CommandResult]:
    session.setup_functions = {"rrlab evaluate rule-table.json": download_explorer_table}
    return list(session.run_page(DOCS_DIRECTORY / "guide-thresholds.md"))


def run_production_guide(session: Session) -> list[CommandResult]:
    write_requests(session.directory, ["chat", "copy"] * 45)
    session.substitutions = {
        ":8001/": f":{start_server(session.exit_stack, 'chat')}/",
        ":8002/": f":{start_server(session.exit_stack, 'copy')}/",
        "8080": str(find_free_port()),
    }
    return list(session.run_page(DOCS_DIRECTORY / "guide-production.md"))


GUIDE_RUNNERS = {"bundled": run_bundled_guides, "thresholds": run_thresholds_guide, "production": run_production_guide}


def run_guide(name: str, directory: Path) -> list[CommandResult]:
    with ExitStack() as exit_stack:
        return GUIDE_RUNNERS[name](Session(directory, exit_stack))


if __name__ == "__main__":
    for guide_name in sys.argv[1:] or GUIDE_RUNNERS:
        with TemporaryDirectory() as temporary_directory:
            write_outputs(run_guide(guide_name, Path(temporary_directory)))
