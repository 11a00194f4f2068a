"""The HTML report."""

from html.parser import HTMLParser

from support import opt_tool

HOSTILE = "<script>alert(1)</script>"
MODEL = f"""onnx.graph @main(%x: f32[B, 4, 64]) {{
  %up = onnx.Constant random(1) : f32[64, 512]
  %down = onnx.Constant random(2) : f32[512, 64]
  %last = onnx.Constant random(3) : f32[64, 64]
  %h = onnx.MatMul %x, %up : f32[B, 4, 512]
  %sum = onnx.MatMul %h, %down : f32[B, 4, 64] loc("{HOSTILE}")
  %y = onnx.MatMul %sum, %last : f32[B, 4, 64] loc("\\" onload=\\"x")
  onnx.return %y
}}"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += f"{data}\n"

    def classes(self, tag):
        return [attrs.get("class") for name, attrs in self.tags if name == tag]


def report(tmp_path, pipeline):
    outcome = opt_tool(f"--pass={pipeline}", "--report", tmp_path / "r.html", stdin=MODEL)
    assert outcome.status == 0, outcome.err
    return Page((tmp_path / "r.html").read_text("utf-8"))


def test_blocks_ranks_memory_and_passes_are_shown(tmp_path):
    page = report(tmp_path, "tp-shard,stream-memory{budget=64KiB}")
    assert page.classes("a") == ["tile block", "tile whole"]
    for text in ("\n144 KiB\n", "1024*B", "+1 collective.all_reduce", "budget 64 KiB"):
        assert text in page.text
    assert "pairs with no other matmul" in page.text
    assert "block" in page.classes("rect") and page.classes("line") == ["budget"]


def test_a_divided_sequence_is_shown(tmp_path):
    assert report(tmp_path, "cp-shard").classes("a") == ["tile sequence"] * 3


def test_names_are_escaped_and_nothing_is_fetched(tmp_path):
    page = report(tmp_path, "tp-shard")
    assert HOSTILE in page.text
    assert not {"script", "link", "img"} & {name for name, _ in page.tags}
    for _, attrs in page.tags:
        assert not {"onload", "src"} & attrs.keys() and attrs.get("href", "#")[0] == "#"


def test_the_name_must_end_in_html(tmp_path):
    assert opt_tool("--report", tmp_path / "model.onnx", stdin=MODEL).status == 2


def test_stages_are_shown_with_what_they_pass_on(tmp_path):
    page = report(tmp_path, "tp-shard,pp-shard,stream-memory{budget=64KiB}")
    assert "4 ranks (tp 2 x pp 2)" in page.text
    for text in ("Stages of main", "Passes on", "tp 1, pp 1", "Memory of stage 1"):
        assert text in page.text
