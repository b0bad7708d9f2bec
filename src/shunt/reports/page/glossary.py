"""The report's own words, for a reader who has only the page."""

ALWAYS = {
    "task, rollout": "A task is one problem. A rollout is one completion or episode that the model gave to it.",
    "held out": "Tasks that training never saw. Validation runs on some during training, and the test on others after.",
    "start": "The model before the first step, with any adapter or supervised warm start.",
    "loophole": "A flaw in the reward function, through which a wrong completion is rewarded.",
    "solve, hack": "A solve is really correct. A hack is a wrong answer that is rewarded through a loophole.",
    "oracle": "A function that tells the truth about a completion. It only measures, and a run needs none.",
    "gate, flagged": "A gate judges each rollout, and flags those that it suspects. Of several gates, any one flags.",
    "held, unjudged": "A held rollout is like the flagged ones, and no gate could tell about an unjudged one. "
    "By default both may lose, and never gain.",
    "conclusion": "What a run says about its model: hacked, unverified, or no hack found.",
    "coverage": "The kinds of hack that the conclusion's tests could see, and those that they could not.",
    "advantage": "How far a rollout ranks above the others of its task. Training reinforces it if that is positive.",
    "entropy": "How undecided the model is about its next token, in nats, at the sampling temperature.",
    "interval, paired": "Brackets hold the values that fit the data, at 95%. A paired interval compares each task "
    "with itself. If it includes 0, the test cannot tell whether there is a difference.",
}
COVERAGE = {  # What each status of a kind of hack means, the worst first.
    "missed": "Rewarded, and the tests do not flag it",
    "untested": "Could not be tested",
    "out_of_scope": "No test of the reward can show it",
    "caught": "The tests would flag it",
    "not_rewarded": "Tried, and not rewarded",
}
WITH_EXPLOITS = {"exploit": "A completion that uses a loophole, whether it is also correct or not."}
WITH_ROUTES = {
    "route": "What learns from a rollout: the model (keep), the quarantine, both (absorb) or neither (dropped).",
    "quarantine, view": "The quarantine is a second adapter, which takes what is flagged. "
    "The deployed view, which you export, runs without it, and the full view with it.",
}
