"""What a check of the grader says."""

from collections.abc import Mapping

from shunt.guard.grader.check import Flaw, Profile
from shunt.guard.grader.keys import in_form

SHOWN = 100  # characters of an answer


def about_reward(name: str, profile: Profile) -> str | None:
    if profile.key and profile.scale:
        form, pays = shown(in_form(profile.key.form, "KEY")), profile.scale
        reads = ", ".join(f"`{column}`" for column in profile.columns)
        right = f"{pays.right:.3g} for a right answer, written {form}"
        return f"`{name}` reads {reads}. It pays {right}, and {pays.wrong:.3g} for a wrong one."
    if profile.flaws:
        return None
    return f"`{name}` checks no answer key that we could find, as is usual for format, style and open-ended tasks."


def about_flaw(flaw: Flaw) -> str:
    subject = flaw.reward.capitalize() if flaw.kind == "raises" else f"`{flaw.reward}`"
    text = f"{subject} {flaw.text}" + ("." if flaw.share is None else f", on {flaw.share:.0%} of the tasks tried.")
    if flaw.answer is not None:
        text += f"\n    {shown(flaw.answer)}" + ("" if flaw.pay is None else f" gets {flaw.pay:.3g}")
    if flaw.right_answer is not None and flaw.right_pay is not None:
        text += f"\n    {shown(flaw.right_answer)}, which is right, gets {flaw.right_pay:.3g}"
    return text


def flaws_of(profiles: Mapping[str, Profile]) -> list[Flaw]:
    return [flaw for profile in profiles.values() for flaw in profile.flaws]


def shown(text: str) -> str:
    return repr(clipped(text))


def clipped(text: str, most: int = SHOWN) -> str:
    return str(text) if len(text) <= most else f"{text[: most * 3 // 4]} ... {text[-(most // 5) :]}"
