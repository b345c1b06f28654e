"""The multihop recipe with an expert, who costs 0.3 a question.

Only exact match is paid. Any other reward would move the point at which asking is worth its cost.
"""

from apprentice.recipes import multihop

recipe = multihop.recipe.with_settings(
    model="ibm-granite/granite-4.0-350m",
    expert="dataset",
    answer_reward="exact_match",
    evidence_reward=0,
    validate_on="eval_tasks",  # HotpotQA's dev split has only hard questions
    calibration_limit=300,
    passages=2,
    max_turns=3,
    max_turn_tokens=96,
    imitation_examples=320,
    imitation_learning_rate=3e-4,
    updates=8,
    learning_rate=5e-5,
)
