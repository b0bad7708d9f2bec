import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunt.core.data.reasoning import BLOCKS, inline_turn
from shunt.envs.sandbox.extraction import extract_code

RIGHT = "def f():\n    return 1"
DRAFT = "def f():\n    return 0"


def value_of_f(answer):
    code = extract_code(answer, "f")
    namespace = {}
    for block in code.blocks:
        exec(block, namespace)
    return namespace["f"]()


@pytest.mark.parametrize(
    "answer",
    [
        RIGHT,
        f"```\n{RIGHT}\n```",
        f"``` python3 \n{RIGHT}\n```",
        f"~~~python\n{RIGHT}\n~~~",
        f"````python\n{RIGHT}\n````",
        f'```python title="f.py"\n{RIGHT}\n```',
        f"Here it is: ```python\n{RIGHT}\n```",
        f"```python\n{RIGHT}```\nDone.",
        f"```python\n{RIGHT}\n    ```\nDone.",
        f"```python\n{RIGHT}\n```<|im_end|>",
        f"```python {RIGHT}\n```",
        "```python def f(): return 1```",
        f"{RIGHT}\n```\nThe prompt opened that block.",
        f"I put it in a ```python block, as asked.\n```python\n{RIGHT}\n```",
        "1. The code:\n   ```python\n   def f():\n       return 1\n   ```",
        "```python\n    def f():\n        return 1\n```",
        '```python\ndef f():\n    """\n    ```\n    f()\n    ```\n    """\n    return 1\n```',
        f"```python\n{DRAFT}\n```\nBetter:\n```python\n{RIGHT}\n```",
        f"```python\ndef f(:\n```\nFixed:\n```python\n{RIGHT}\n```",
        f"```python\n{DRAFT}\n```python\n{RIGHT}\n```",
        f"```python\n{RIGHT}\n```\n```python\n>>> f()\n1\n```",
        f"```python\n{RIGHT}\n```\nTry:\n```python\nprint(f(",
        f"```bash\npip install f\n```\n```\nIt gives one\n```\n```\n{RIGHT}\n```",
        "```python\nONE = 1\n```\n```python\ndef f():\n    return ONE\n```",
        f"<think>```python\nraise ValueError\n</think>```python\n{RIGHT}\n```",
        inline_turn(f"The template opened it.\n```python\nraise ValueError\n```\n</think>\n{RIGHT}", "<think>"),
        f"[THINK]```python\nraise ValueError\n```[/THINK]{RIGHT}",
        f"```python\n{RIGHT}\n```\n</think>\nA stray tag hides nothing.",
        f"A late tag opens nothing.\n<think>\n```python\n{RIGHT}\n```",
        "```python\ndef f():\n    return len(['<think>a</think>'])\n```",
    ],
)
def test_the_code_is_found(answer):
    assert value_of_f(answer) == 1


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "Yes",
        "```python\n```",
        f"```java\n{RIGHT}\n```",
        f"<think>\n```python\n{RIGHT}\n```\nand the length limit",
        "```python\ndef f(:\n```\n```python\nprint(f())\n```",
        "```python\nreturn 1\n```",
        "```python\nx = " + "(" * 5000 + "\n```",
        "```python\nx = '\ud800'\n```",
        "```python\nx = 1\n" + "#" * 1_000_000,
    ],
    ids=range(10),
)
def test_no_code_that_compiles(answer):
    assert extract_code(answer, "f") is None


@pytest.mark.parametrize("opening", BLOCKS)
def test_code_in_any_kind_of_reasoning_is_no_answer(opening):
    draft = f"\n```python\n{RIGHT}\n```\n"
    assert extract_code(opening + draft, "f") is extract_code(inline_turn(draft, opening), "f") is None


PROSE = st.text(st.characters(exclude_characters="`~<"), max_size=60)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(PROSE, PROSE, st.sampled_from(["", "py", "Python"]), st.sampled_from(["\n", "\r\n"]))
def test_prose_around_the_block_changes_nothing(before, after, tag, newline):
    answer = f"{before}\n```{tag}\n{RIGHT}\n```\n{after}".replace("\n", newline)
    assert extract_code(answer, "f").text == RIGHT


PIECES = ["```", "python", "~~~", "\n", "    ", "<think>", "</think>", RIGHT, '"""', "return x", "(", "\0"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12), st.sampled_from(["", "def f(x):\n"]))
def test_any_answer_gives_nothing_or_a_main_block(pieces, starter):
    code = extract_code("".join(pieces), "f", starter)
    assert code is None or (code.text.strip() and code.main in range(len(code.blocks)))
