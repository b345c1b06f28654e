"""The multihop recipe with an expert, who costs 0.3 a question.

Only exact match is paid. Any other reward would move the point at which asking is worth its cost.
"""

from apprentice.recipes import multihop

recipe = multihop.recipe.with_settings(
    expert="dataset",
    answer_reward="exact_match",
    evidence_reward=0,
    validate_on="eval_tasks",  # HotpotQA's dev split has only hard questions
)
