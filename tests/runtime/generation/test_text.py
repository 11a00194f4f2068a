import pytest
from hypothesis import given
from hypothesis import strategies as st
from meshwright.api import Generator, MeshwrightError
from meshwright.runtime.generation.text import TextStream
from support.decoders import byte_tokenizer, write_json, write_script
from tokenizers import Tokenizer, decoders, models, normalizers

BYTES = byte_tokenizer()


def piece_tokenizer():
    """As Llama 2's: decoding drops the first space, and rare characters are spelled in bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁ab"]
    vocabulary, merges = {p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("▁a", "b")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def texts(**sizes):
    return st.lists(st.sampled_from(["a", "b", " ", "é", "日", "🙂"]), **sizes).map("".join)


@pytest.mark.parametrize("tokenizer", [BYTES, piece_tokenizer()], ids=["bytes", "pieces"])
@given(prompt=texts(min_size=1), parts=st.lists(texts()), stop=st.none() | texts(min_size=1))
def test_the_pieces_make_up_the_text_before_the_stop(tokenizer, prompt, parts, stop):
    stream = TextStream(tokenizer.decode, tokenizer.encode(prompt).ids, [stop] if stop else [])
    shown = ""
    for token in tokenizer.encode("<s>".join(parts)).ids:
        if not stream.has_stopped:
            shown += stream.push(token)
    text = "".join(parts)
    assert shown + stream.finish() == (text.partition(stop)[0] if stop else text)


def speaker(folder, text):
    """A model that says `text` after a prompt of one token."""
    BYTES.save(str(folder / "tokenizer.json"))
    write_json(folder / "config.json", text_config={"eos_token_id": BYTES.token_to_id("</s>")})
    return Generator(write_script(folder / "m.onnx", BYTES.encode(text).ids))


@pytest.mark.parametrize(
    ("text", "options", "pieces", "reason"),
    [
        ("aé日</s>b", {}, ["a", "é", "日"], "end"),
        ("aENxENDb", {"stop": ["END", "b"]}, ["a", "ENx"], "stop"),
        ("aEN</s>", {"stop": "END"}, ["a", "EN"], "end"),
        ("a<turn>b</s>", {}, ["a", "b"], "end"),
        ("a<turn>b</s>", {"stop": "<turn>"}, ["a"], "stop"),
        ("a日", {"max_new_tokens": 2}, ["a", "\ufffd"], "length"),
    ],
)
def test_text_streams_as_soon_as_it_is_certain(tmp_path, text, options, pieces, reason):
    seen = []
    with speaker(tmp_path, text) as generator:
        [completion] = generator.generate("?", on_text=lambda _, new: seen.append(new), **options)
    assert (seen, completion.text, completion.reason) == (pieces, "".join(pieces), reason)


def test_a_tokenizer_from_elsewhere_neither_cuts_nor_pads(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(1)
    tokenizer.enable_padding(length=4)
    tokenizer.save(str(path := tmp_path / "words.json"))
    model = write_script(tmp_path / "model" / "m.onnx", BYTES.encode("abcdef").ids)
    with Generator(model, tokenizer=path) as generator:
        assert generator.generate("??", max_new_tokens=2)[0].text == "bc"
    path.write_text("{}")
    with pytest.raises(MeshwrightError, match=r"words\.json: error: this is not a tokenizer"):
        Generator(model, tokenizer=path).generate("?")
