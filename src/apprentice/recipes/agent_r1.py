"""The multihop recipe with the Agent-R1 paper's settings. Needs a large GPU; not yet run.

From the paper (arXiv 2511.14460): the model, the number of questions, dense retrieval of the top 5,
5 turns, the reward, full fine-tuning, both learning rates and the KL weight. The batch shape, the
reply length and the encoder are our choice, and search covers the data sets' own paragraphs.
"""

from apprentice.recipes.multihop import Multihop, read_questions

recipe = Multihop(
    model="Qwen/Qwen2.5-3B-Instruct",
    tasks=["hf:hotpotqa/hotpot_qa:distractor:train", "hf:framolfese/2WikiMultihopQA:train"],
    eval_tasks=[
        "hf:hotpotqa/hotpot_qa:distractor:validation",
        "hf:framolfese/2WikiMultihopQA:validation",
        "hf:dgslibisey/MuSiQue:validation",
    ],
    reader=read_questions,
    imitation_examples=0,
    algorithm="grpo",
    lora_rank=0,
    learning_rate=1e-6,
    kl_weight=0.001,
    updates=400,
    tasks_per_update=128,
    group_size=5,
    max_turns=5,
    max_turn_tokens=512,
    retriever="dense",
    passages=5,
    passage_words=200,
    follow_links=False,
    repeat_question=False,
    answer_reward="format_gated",
    evidence_reward=0,
    batch_tokens=4096,
    cache_gb=8,
    max_concurrent_episodes=256,
    checkpoint_every=25,
)
