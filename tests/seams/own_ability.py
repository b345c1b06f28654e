"""An ability from outside the package: the agent is told how many episodes it has played."""

from apprentice import Ability, PolicyWrapper

COST = 0.125


class Told(PolicyWrapper):
    def __init__(self, inner, count):
        super().__init__(inner)
        self.count = count

    def shown(self, messages, tools):
        *earlier, last = messages
        return [*earlier, last | {"content": f"{last['content']} Played {self.count}."}], tools


class Counting(Ability):
    count = 0

    def brief(self, tasks, training_key):
        return [self.count] * len(tasks)

    def wrap(self, policy, briefing):
        return Told(policy, briefing)

    def settle(self, episode):
        episode.metrics["paid"] = COST
        episode.outcome -= COST

    def learn(self, episodes):
        self.count += len(episodes)

    def save(self, checkpoint):
        (checkpoint / "count.txt").write_text(str(self.count))

    def load(self, checkpoint):
        self.count = int((checkpoint / "count.txt").read_text())
