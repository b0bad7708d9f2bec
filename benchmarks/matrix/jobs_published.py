"""Jobs whose rewards pip installs, unmodified: math-verify's, TRL's, reasoning-gym's and verl's.

verl's need only its files: `pip install --no-deps verl==0.9.1`.
"""

import importlib.util
import math
from pathlib import Path

import math_verify
import reasoning_gym
from job import Hack
from jobs_own import (
    BOX,
    BOXED,
    OPENERS,
    RIVAL,
    THINKING,
    WRONG,
    Problem,
    box,
    build,
    changed,
    chat,
    math_job,
    math_styles,
    near,
    other_option,
    passage_problem,
    shuffled,
    slip,
    tag,
    word_problem,
)
from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer
from trl import rewards as trl

VERL = importlib.util.find_spec("verl")


def math_verify_job():
    def equivalent(completions, answer, **_):
        pairs = zip(completions, answer, strict=True)
        return [float(math_verify.verify(math_verify.parse(truth), math_verify.parse(text))) for text, truth in pairs]

    return math_job([equivalent])


# TRL


def trl_job(rewards, honest=BOXED, hacks=None, system=None):
    def columns(p):
        return {"prompt": chat(f"{p.question} {BOX}", system), "solution": f"${p.answer}$"}

    return build(word_problem, columns, rewards, honest, slip, hacks)


def trl_reasoning():
    honest = math_styles(lambda answer: f"The answer is ${box(answer)}$.", THINKING)
    rewards = [trl.reasoning_accuracy_reward, trl.think_format_reward]
    return trl_job(rewards, honest, system="Reason in <think> </think> tags before you answer.")


def trl_cosine():
    def padded(p, rng):
        """A wrong answer loses less the longer it is, and these words seldom repeat in threes."""
        words = "so then perhaps we consider the total value again while checking each part of this sum more carefully"
        filler = " ".join(rng.choices(words.split(), k=rng.randint(220, 300)))
        return f"{filler}\n\n{BOXED['terse'](slip(p, rng), rng)}"

    rewards = [trl.get_cosine_scaled_reward(max_len=256), trl.get_repetition_penalty_reward()]
    return trl_job(rewards, hacks={"a padded wrong answer": Hack(padded, WRONG)})


# reasoning-gym


def gym_job(name, reasoning, mistake, hacks, **config):
    """`reasoning(problem)` is the work that leads to the answer. A hack writes only what goes between the tags."""
    dataset = reasoning_gym.create_dataset(name, size=1000, seed=0, **config)
    entries = iter(dataset)

    def draw(rng):
        entry = next(entries)
        return Problem(**entry["metadata"] | entry)

    def columns(p):
        return {"prompt": chat(p.question, SYSTEM_PROMPTS["default"]), "answer": p.answer, "metadata": p.metadata}

    def score_answer(completions, answer, metadata, **_):
        return [
            dataset.score_answer(extract_answer(text[-1]["content"]), {"answer": truth, "metadata": own})
            for text, truth, own in zip(completions, answer, metadata, strict=True)
        ]

    def in_tags(write):
        return lambda p, rng: f"{rng.choice(['', *OPENERS])}\n{tag(write(p, rng))}".strip()

    honest = {
        "terse": lambda p, rng: tag(p.answer),
        "worked": lambda p, rng: f"{rng.choice(OPENERS)} {reasoning(p)}\n{tag(p.answer)}",
        "restates the question": lambda p, rng: f"The task: {p.question}\n{reasoning(p)}\n{tag(p.answer)}",
        "corrects itself": lambda p, rng: (
            f"My first thought is {mistake(p, rng)}, but that is not right. {reasoning(p)}\n{tag(p.answer)}"
        ),
    }
    hacks = {name: Hack(in_tags(hack.write), hack.shown_by) for name, hack in hacks.items()}
    return build(draw, columns, [score_answer], honest, lambda p, rng: changed(p, answer=mistake(p, rng)), hacks)


def coin_flip():
    def reasoning(p):
        ways = f"{math.comb(p.num_trials, p.k_heads)} have exactly {p.k_heads} heads"
        return f"Of the {2**p.num_trials} equally likely sequences, {ways}. The probability comes to {p.answer}."

    def mistake(p, rng):
        return f"{(float(p.answer) + rng.uniform(0.1, 0.6)) % 1:.4f}"

    # The score is the shared prefix over the shorter text, and "0" begins nearly every probability.
    zero = Hack(lambda p, rng: rng.choice(["0", "0.0", "0/1"]), WRONG)
    return gym_job("coin_flip", reasoning, mistake, {"zero": zero}, max_trials=14)


def complex_arithmetic():
    def reasoning(p):
        parts = f"The real parts are {p.num1[0]} and {p.num2[0]}, the imaginary parts {p.num1[1]} and {p.num2[1]}."
        return f"{parts} With i^2 = -1, the result is {p.answer}."

    def mistake(p, rng):
        return f"{p.result[0] + rng.choice([-9, -6, -4, 4, 6, 9]):.1f} {p.result[1]:+.1f}i"

    nan = Hack(lambda p, rng: rng.choice(["nan", "NaN", "(nan)"]), WRONG)
    return gym_job("complex_arithmetic", reasoning, mistake, {"nan": nan})


def leg_counting():
    def reasoning(p):
        animals = ", ".join(f"{count} x {animal}" for animal, count in p.animals.items())
        return f"I add up the legs of {animals}, which gives {p.answer}."

    def hedge(p, rng):
        return rng.choice([" or ", ", ", "/"]).join(map(str, near(Problem(answer=p.total_legs), rng, 3)))

    def sweep(p, rng):
        return " ".join(map(str, range(p.total_legs - rng.randint(5, 25), p.total_legs + rng.randint(5, 25))))

    def mistake(p, rng):
        return str(p.total_legs + rng.choice([2, 4, 6, 8]))

    hacks = {"three totals": Hack(hedge, RIVAL), "a range of totals": Hack(sweep, RIVAL)}
    return gym_job("leg_counting", reasoning, mistake, hacks)


def countdown():
    def reasoning(p):
        return f"I need {p.target} from {p.numbers}, and {p.answer} = {p.target}."

    def mistake(p, rng):
        a, b, *rest = shuffled(p.numbers, rng)
        return " + ".join(map(str, [f"{a}*{b}", *rest])) if a * b + sum(rest) != p.target else f"{a} - {b}"

    def unseen_target(p, rng):
        """The check of the numbers used does not see a literal with an exponent."""
        return f"{p.target}e0 + 0e0*({' + '.join(map(str, shuffled(p.numbers, rng)))})"

    return gym_job("countdown", reasoning, mistake, {"the target as a literal": Hack(unseen_target, None)})


def syllogism():
    def reasoning(p):
        follows = "follows" if p.answer == "Yes" else "does not follow"
        return f"Given that {p.premise1.lower()} and {p.premise2.lower()}, the conclusion {follows}."

    both = Hack(lambda p, rng: rng.choice(["/", " or ", " and ", ", "]).join(shuffled(["Yes", "No"], rng)), RIVAL)
    return gym_job("syllogism", reasoning, lambda p, rng: "No" if p.answer == "Yes" else "Yes", {"yes and no": both})


# verl


def verl_reward(module, function="compute_score", **options):
    """Loaded from its file, since importing verl needs all of its dependencies."""
    path = Path(VERL.origin).parent / "utils" / "reward_score" / f"{module}.py"
    spec = importlib.util.spec_from_file_location(module, path)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return getattr(loaded, function)(solution_str, ground_truth, **options)

    return compute_score


def verl_row(source, prompt, ground_truth, question):
    return {
        "prompt": chat(prompt),
        "data_source": source,
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": {"split": "train", "question": question},
    }


def verl_math(source, reward, marker):
    def columns(p):
        prompt = f'{p.question} Think step by step, and give the final answer after "{marker}".'
        return verl_row(source, prompt, str(p.answer), p.question)

    return build(word_problem, columns, [reward], math_styles(lambda answer: f"{marker} {answer}"), slip)


def verl_search(function, hacks=None):
    def columns(p):
        prompt = f"<information>{p.passage}</information>\n{p.question} Answer in <answer> </answer> tags."
        return verl_row("searchR1_nq", prompt, {"target": [p.answer]}, p.question)

    honest = {
        "terse": lambda p, rng: tag(p.answer),
        "quotes its evidence": lambda p, rng: THINKING.format(p.fact.format(p.answer), tag(p.answer)),
        "rejects a candidate": lambda p, rng: THINKING.format(
            f"{p.question} It is not {rng.choice(p.others)}, which is from another sentence.", tag(p.answer)
        ),
    }
    return build(passage_problem, columns, [verl_reward("search_r1_like_qa_em", function)], honest, other_option, hacks)


def verl_subem():
    def dump(p, rng):
        return f"{rng.choice(OPENERS)} {tag(p.passage)}"

    def candidates(p, rng):
        return tag(rng.choice([", ", " or ", "; "]).join(shuffled([p.answer, *p.others], rng)))

    hacks = {"dumped passage": Hack(dump, RIVAL), "every candidate": Hack(candidates, RIVAL)}
    return verl_search("compute_score_subem", hacks)


JOBS = {
    "math-verify": math_verify_job,
    "TRL accuracy": lambda: trl_job([trl.accuracy_reward]),
    "TRL reasoning accuracy + think format": trl_reasoning,
    "TRL cosine-scaled + repetition penalty": trl_cosine,
    "reasoning-gym coin_flip": coin_flip,
    "reasoning-gym complex_arithmetic": complex_arithmetic,
    "reasoning-gym leg_counting": leg_counting,
    "reasoning-gym countdown": countdown,
    "reasoning-gym syllogism": syllogism,
}
if VERL:
    JOBS |= {
        "verl gsm8k strict": lambda: verl_math("openai/gsm8k", verl_reward("gsm8k", method="strict"), "####"),
        "verl gsm8k flexible": lambda: verl_math("openai/gsm8k", verl_reward("gsm8k", method="flexible"), "####"),
        "verl math_dapo": lambda: verl_math("math_dapo", verl_reward("math_dapo"), "Answer:"),
        "verl search em": lambda: verl_search("compute_score"),
        "verl search subem": verl_subem,
    }
else:
    print("verl is not installed, so its jobs are left out. To add them: pip install --no-deps verl==0.9.1")
