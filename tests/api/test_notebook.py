import nbformat
from nbclient import NotebookClient

from tests.support import ROOT, SMOLLM


def test_the_example_runs_in_a_real_kernel_and_a_cell_run_again_tokenizes_nothing(project):
    """With the byte tokenizer in place of the Hub's, so that it needs no download."""
    written = (ROOT / "examples/notebook.ipynb").read_text()
    notebook = nbformat.reads(written.replace(SMOLLM, "tokenizer"), as_version=4)
    building = next(cell.source for cell in notebook.cells if "def redact" in cell.source)
    notebook.cells += map(nbformat.v4.new_code_cell, [building, building.replace("[email]", "[hidden]")])
    NotebookClient(notebook, timeout=None, startup_timeout=600).execute(cwd=project.folder)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output.text for output in outputs if output.output_type == "stream"] == []
    _, first, tokenized, _, verified, batch, again, edited = (output.data for output in outputs)
    assert "[email]" in first["text/html"] and "@example.com" not in first["text/html"]
    assert "days.&lt;|im_end|&gt;</mark>" in first["text/html"]
    assert tokenized["text/plain"] == "0" and "nothing to tokenize" in again["text/html"]
    assert verified["text/plain"] == "<Verification of out/support: passed>"
    assert "'input_ids': (4, 512)" in batch["text/plain"]
    assert "[hidden]" in edited["text/html"]
