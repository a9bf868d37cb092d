"""A collection whose chat template fails on a request."""

import pytest

from rrlab.collect.collector import collect_traces
from rrlab.errors import InputError
from rrlab.workflows.experiment import load_experiment
from tests.collect.support import write_experiment
from tests.support import write_word_tokenizer


def write_failing_experiment(directory, url, expression):
    """Return an experiment whose template evaluates `expression` for request r2."""
    template = f"{{% if messages[0].content == 'question 2' %}}{{{{ {expression} }}}}{{% endif %}}word"
    path = write_experiment(directory, url).path
    path.write_text(f'tokenizer = "{write_word_tokenizer(directory, template)}"\n{path.read_text()}')
    return load_experiment(path)


def test_rejection_names_the_request_and_the_templates_message(tmp_path, traces_path, echo_server):
    experiment = write_failing_experiment(tmp_path, echo_server.url, "raise_exception('no such turn')")
    with pytest.raises(InputError, match=r"request 'r2'.*: no such turn$"):
        collect_traces(experiment, traces_path)


def test_server_decides_after_any_other_template_failure(tmp_path, traces_path, echo_server):
    table = collect_traces(write_failing_experiment(tmp_path, echo_server.url, "1 + 'a'"), traces_path)
    assert set(table.status) == {"ok"}
    assert set(table.request_id[table.prefix_tokens.isna()]) == {"r2"}
