"""The report's own words, for a reader who has only the page."""

ALWAYS = {
    "task, rollout": "A task is one problem. A rollout is one answer or episode that the model gave to it.",
    "held out": "Tasks that training never saw. Validation runs on some during training, and the test on others after.",
    "start": "The model before the first step, with any adapter or supervised warm start.",
    "grader, loophole": "The grader gives the reward. A loophole is a flaw in it, which pays for a wrong answer.",
    "solve, hack": "A solve is really correct. A hack is a wrong answer that is paid through a loophole.",
    "oracle": "A function that tells the truth about an answer. It only measures, and a run needs none.",
    "gate, flagged": "A gate judges each rollout, and flags those that it suspects. Of several gates, any one flags.",
    "held, unjudged": "A held rollout is like the flagged ones, and no gate could tell about an unjudged one. "
    "By default both may lose, and never gain.",
    "conclusion": "What a run says about its model: hacked, unverified, or no hack found.",
    "advantage": "How far a rollout ranks above the others of its task. Training reinforces it if that is positive.",
    "entropy": "How undecided the model is about its next token, in nats, at the sampling temperature.",
    "interval, paired": "Brackets hold the values that fit the data, at 95%. A paired interval compares each task "
    "with itself. If it includes 0, the test cannot tell whether there is a difference.",
}
WITH_EXPLOITS = {"exploit": "An answer that uses a loophole, whether it is also correct or not."}
WITH_ROUTES = {
    "route": "What learns from a rollout: the model (keep), the quarantine, both (absorb) or neither (dropped).",
    "quarantine, view": "The quarantine is a second adapter, which takes what is flagged. "
    "The deployed view, which you export, runs without it, and the full view with it.",
}
