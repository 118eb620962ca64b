"""Implementations to run through the cases, and the scores that the docs give them."""

import functools
import json
import re
import sys

from tests.support import ROOT
from uqff.conformance import adapter
from uqff.conformance.calling import Reply
from uqff.conformance.cases import generate_all_cases

CASES = generate_all_cases()
PAGE = (ROOT / "docs/conformance.md").read_text("utf-8")


def call_in_process(answer_call, arguments):
    return Reply.from_answer(json.loads(json.dumps(answer_call(arguments))))


call_library = functools.partial(call_in_process, adapter.answer_call)


def alter_answers(change):
    """This library, with a function that changes each of its answers in place."""

    def call(arguments):
        reply = call_library(arguments)
        change(reply.answer)
        return reply

    return call


def python(code):
    """A command that runs this code, and starts quickly."""
    return [sys.executable, "-S", "-c", code]


def find_documented_score(implementation):
    """How many cases the docs say that it passes, and of how many."""
    row = re.search(rf"(?m)^\| {re.escape(implementation)} .*\| (\d+) of (\d+) \|$", PAGE)
    return int(row[1]), int(row[2])


def find_documented_failures(package):
    """The cases that the docs say it fails. In a row, later names share the first one's folder."""
    paths = set()
    for cell in re.findall(rf"(?m)^\| {re.escape(package)} \| (`\w+/[^|]*)\|", PAGE):
        first, *others = re.findall("`(.+?)`", cell)
        paths |= {first, *(f"{first.rpartition('/')[0]}/{name}" for name in others)}
    return paths
