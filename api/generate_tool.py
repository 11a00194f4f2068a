"""The part of `meshwright-run` that generates text."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np

from ..base.companions import TokenRules
from ..base.dtypes import Array
from ..base.errors import MeshwrightError, Place
from ..base.windows import DEFAULT_WINDOW, read_text
from ..base.wording import counted
from ..runtime.archive import read_arrays, write_arrays
from ..runtime.generation.generator import DEFAULT_NEW_TOKENS, Generator, Prompt
from ..runtime.generation.row import Completion

_WHILE_GENERATING: Final = (
    *("prompts", "max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop"),
    *("micro_batches", "output"),
)


class Message(NamedTuple):
    """The text of a `--chat`."""

    content: str


def _ids(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise argparse.ArgumentTypeError(f"write token ids as in 1,2,3, not {text!r}")
    return [int(part) for part in parts]


def add_generation_flags(parser: argparse.ArgumentParser, count: Callable[[str], int]) -> list[str]:
    """Return the flags' names in the parsed arguments. Each is None unless it is given."""
    group = parser.add_argument_group(
        "to generate text", "Each prompt adds a row to the batch. Decoding is greedy by default."
    )
    row: dict[str, Any] = {"dest": "prompts", "action": "append"}
    add, new = group.add_argument, f"the most tokens to add (default: {DEFAULT_NEW_TOKENS})"
    flags = [
        add("--prompt", **row, metavar="TEXT", help="text to continue"),
        add("--prompt-ids", **row, type=_ids, metavar="1,2,3", help="token ids to continue"),
        add("--chat", **row, type=Message, metavar="TEXT", help="a message for the chat template"),
        add("--system", action="append", metavar="TEXT", help="a system message for --chat"),
        add("--max-new-tokens", type=count, metavar="N", help=new),
        add("--temperature", type=float, metavar="T", help="sample, with the scores divided by T"),
        add("--top-k", type=count, metavar="K", help="sample among the K likeliest tokens"),
        add("--top-p", type=float, metavar="P", help="sample among the likeliest that sum to P"),
        add("--seed", type=int, metavar="N", help="draw the same samples every time"),
        add("--stop", action="append", metavar="TEXT", help="end before TEXT; may be repeated"),
        add("--chunk", type=count, metavar="N", help="read a prompt N tokens at a time"),
        add("--micro-batches", type=count, metavar="N", help="run the rows as N batches in turn"),
        add("--tokenizer", type=Path, metavar="PATH", help="a tokenizer.json, or its folder"),
        add("--encoder", type=Path, metavar="PLAN", help="the encoder of an exported decoder"),
    ]
    add = parser.add_argument_group("to measure how well it predicts a text").add_argument
    flags += [
        add("--perplexity", type=Path, metavar="FILE", help="text, or an .npz with input_ids"),
        add("--window", type=count, metavar="N", help=f"tokens in a window ({DEFAULT_WINDOW})"),
        add("--windows", type=count, metavar="N", help="use only N, from all over the text"),
    ]
    return [flag.dest for flag in flags]


def generation_misuse(args: argparse.Namespace) -> str | None:
    chats = sum(isinstance(prompt, Message) for prompt in args.prompts or ())
    if args.carry or args.steps != 1:
        return "--steps and --carry do not go with generation, which carries the states itself"
    if args.perplexity is None and (args.window or args.windows):
        return "--window and --windows need --perplexity"
    if args.perplexity and any(getattr(args, name) is not None for name in _WHILE_GENERATING):
        return "--perplexity only reads a text, so it takes no prompt, no sampling flags and no -o"
    if args.system and not (chats and len(args.system) in (1, chats)):
        return "--system needs --chat; give it once, or once for each"
    return None


def runner_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("backend", "provider", "threads", "optimize")}


def _open(args: argparse.Namespace) -> Generator:
    options = runner_options(args)
    return Generator(args.plan, tokenizer=args.tokenizer, encoder=args.encoder, **options)


def generate(args: argparse.Namespace) -> int:
    if args.perplexity:
        return _perplexity(args)
    with _open(args) as generator:
        prompts, runner = _prompts(generator, args), generator.runner
        inputs = read_arrays(args.inputs) if args.inputs else None
        speaks, start = 0 in runner.ranks, time.perf_counter()
        completions = generator.generate(
            *prompts,
            max_new_tokens=args.max_new_tokens,
            temperature=args.temperature,
            top_k=args.top_k,
            top_p=args.top_p,
            seed=args.seed,
            stop=args.stop or (),
            chunk=args.chunk,
            micro_batches=args.micro_batches,
            inputs=inputs,
            logits=speaks and args.output is not None,
            on_text=_print_first_row if speaks else None,
        )
        seconds = time.perf_counter() - start
        if not speaks:
            return 0
        print("", *(completion.text for completion in completions[1:]), sep="\n", flush=True)
        if args.output:
            write_arrays(args.output, _results(completions, generator.vocabulary.rules))
        for note in filter(None, [*generator.diagnostics, runner.memory_usage]):
            print(note, file=sys.stderr)
        count = sum(len(completion.tokens) for completion in completions)
        print(
            f"generated {counted(count, 'token')} on {counted(len(runner.plan.ranks), 'rank')} "
            f"in {seconds:.2f} s: {count / seconds:.1f} tokens a second",
            file=sys.stderr,
        )
    return 0


def _perplexity(args: argparse.Namespace) -> int:
    path: Path = args.perplexity
    text = _token_file(path) if path.suffix.lower() == ".npz" else read_text(path)
    with _open(args) as generator:
        inputs = read_arrays(args.inputs) if args.inputs else None
        found = generator.perplexity(
            text, window=args.window, windows=args.windows, chunk=args.chunk, inputs=inputs
        )
        if 0 in generator.runner.ranks:
            print(f"perplexity {found.value:.3f} on {counted(found.tokens, 'token')}")
    return 0


def _token_file(path: Path) -> list[int]:
    """The rows one after the other, without their padding."""
    arrays = read_arrays(path)
    ids = arrays.get("input_ids")
    if ids is None or ids.dtype.kind not in "iu":
        raise MeshwrightError("needs integers under the name input_ids", Place(str(path)))
    if (mask := arrays.get("attention_mask", np.ones_like(ids))).shape != ids.shape:
        raise MeshwrightError("attention_mask must have the shape of input_ids", Place(str(path)))
    return ids[mask != 0].tolist()


def _prompts(generator: Generator, args: argparse.Namespace) -> list[Prompt]:
    prompts: list[Prompt] = []
    systems: list[str] = list(args.system or ())
    for prompt in args.prompts or ():
        if isinstance(prompt, Message):
            messages = [{"role": "system", "content": text} for text in systems[:1]]
            prompt = generator.chat([*messages, {"role": "user", "content": prompt.content}])
            systems = systems[1:] or systems
        prompts.append(prompt)
    return prompts


def _print_first_row(row: int, text: str) -> None:
    """The other rows wait for the end, since their pieces would interleave."""
    if row == 0:
        print(text, end="", flush=True)


def _results(completions: Sequence[Completion], rules: TokenRules) -> dict[str, Array]:
    """Rows that ended early are padded: their tokens as in transformers, their logits with 0."""
    lengths = np.array([len(completion.tokens) for completion in completions])
    is_real: Array = np.arange(int(lengths.max())) < lengths[:, None]
    pad = next(token for token in (rules.pad_token_id, *rules.end_tokens, -1) if token is not None)
    scores = np.concatenate([each.logits for each in completions if each.logits is not None])
    tokens = np.full(is_real.shape, pad, np.int64)
    logits = np.zeros((*is_real.shape, scores.shape[1]), scores.dtype)
    tokens[is_real] = np.concatenate([completion.tokens for completion in completions])
    logits[is_real] = scores
    return {"tokens": tokens, "logits": logits, "lengths": lengths}
