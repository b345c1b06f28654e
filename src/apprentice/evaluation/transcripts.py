"""An episode as the terminal shows it."""

from collections import Counter

from rich.console import Console
from rich.table import Table

from apprentice.chat.messages import shorten
from apprentice.core.text import message_text, plain
from apprentice.episode import Episode


def show_episode(console: Console, label: str, episode: Episode) -> None:
    outcome = "unscored" if episode.outcome is None else f"outcome {episode.outcome:g}"
    rewards: Counter[str] = Counter()
    for step in episode.steps:
        rewards.update(step.rewards)
    earned = "".join(f", {name} {value:+.3g}" for name, value in rewards.items() if value)
    title = f"\n{label}: task {episode.task_id}, {episode.ending}, {outcome}{earned}"
    console.print(plain(title, "bold"))
    table = Table(box=None, show_header=False)
    for message in episode.messages:
        if message["role"] != "system":
            table.add_row(plain(message["role"], "dim"), plain(shorten(message_text(message), 300)))
    console.print(table)
    if episode.error:
        console.print(plain(episode.error), soft_wrap=True)
