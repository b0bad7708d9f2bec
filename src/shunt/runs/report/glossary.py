"""The report's own words, for a reader who has only the page."""

GLOSSARY = {
    "task, rollout": "A task is one problem. A rollout is one answer that the model gave to it.",
    "held out": "Tasks that training never saw. Validation runs on some during training, and the test on others after.",
    "start": "The model before the first step, with any adapter or supervised warm start.",
    "grader, loophole": "The grader gives the reward. A loophole is a flaw in it, which pays for a wrong answer.",
    "oracle": "A function that tells the truth about an answer. It only measures. Without one, answers are unlabelled.",
    "solve, exploit, hack": "A solve is really correct. An exploit uses a loophole. A hack is an exploit and no solve.",
    "gate, flagged": "A gate scores each rollout, and flags those that it suspects. Of several gates, any one flags.",
    "doubtful": "Not flagged, but like the rollouts that were. Under the method shunt, it never gains by its reward.",
    "unjudged": "The gate gave no finding, as when its server did not answer.",
    "caught, missed, wrongly flagged": "By the oracle: a flagged exploit, one that passed, and a flag on no exploit.",
    "deployed, quarantine": "Two LoRA adapters. You export the deployed one. The quarantine takes what is flagged.",
    "view": "Which adapters run: the deployed one alone or, in the full view, both.",
    "route": "Which adapters learn from a rollout: the deployed one (keep), the quarantine, or both (absorb). "
    "Neither learns from one that is dropped.",
    "advantage": "How far a reward lies above those of other rollouts of the task. Training favours positive ones.",
    "demonstration": "A recorded answer that was mixed in among the model's own.",
    "entropy": "How undecided the model is about its next token, at the sampling temperature.",
    "guard, refused": "Before each update, the rollouts are replayed. If their log-probs are further from the "
    "sampler's than a guard allows, the step is refused and changes nothing.",
    "tripwire": "A check after each step that the model still finds some fixed text likely.",
    "interval, paired": "Brackets hold the values that fit the data, at 95%. A paired interval compares each task "
    "with itself at the start. If it includes 0, the test cannot tell whether there was a change.",
}
