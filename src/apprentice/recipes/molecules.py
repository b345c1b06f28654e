"""Edit a molecule towards two aims while it stays similar, with RDKit. Needs no data file.

The molecules are from the NCI sample that RDKit ships.
"""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from apprentice import Recipe, Score, ToolCall, ToolEnv, require
from apprentice.rewards import constrained

Chem = require("rdkit.Chem.AllChem", "molecules")
descriptors = require("rdkit.Chem.Descriptors", "molecules")

GROUPS = {"H": "", "OH": "[OH]", "NH2": "[NH2]", "Cl": "[Cl]", "CH3": "[CH3]", "OCH3": "[OH0][CH3]"}
PROPERTIES = {
    # With the least change that counts.
    "logP": (descriptors.MolLogP, 0.25),
    "polarity": (descriptors.TPSA, 8.0),
    "donors": (descriptors.NumHDonors, 1.0),
    "weight": (descriptors.MolWt, 10.0),
}
LEAST_SIMILARITY = 0.4
FINGERPRINT = Chem.GetMorganGenerator(radius=1).GetCountFingerprint


def edited(molecule: Any, old: str, new: str) -> Any:
    """With one group on an aromatic ring replaced, or None if it has no such group."""
    before, after = (f"[cH0:1]{GROUPS[name]}" if GROUPS[name] else "[cH1:1]" for name in (old, new))
    for (product,) in Chem.ReactionFromSmarts(f"{before}>>{after}").RunReactants([molecule], 1):
        return Chem.MolFromSmiles(Chem.MolToSmiles(product))
    return None


def change(name: str, start: Any, end: Any) -> float:
    measure, unit = PROPERTIES[name]
    return float(measure(end) - measure(start)) / unit


def grade(task: dict[str, Any], molecule: Any) -> Score:
    start = Chem.MolFromSmiles(task["smiles"])
    aims = {
        f"aim {n}": float(sign * change(name, start, molecule) >= 1)
        for n, (name, sign) in enumerate(task["aims"].items(), 1)
    }
    similarity = Chem.DataStructs.TanimotoSimilarity(FINGERPRINT(start), FINGERPRINT(molecule))
    return constrained(aims, {"similar": similarity >= LEAST_SIMILARITY})


def make_tasks() -> Iterator[dict[str, Any]]:
    """A random edit decides the aims, so every task can be solved."""
    lines = (Path(Chem.RDConfig.RDDataDir) / "NCI" / "first_5K.smi").read_text().splitlines()
    small = (line.split()[0] for line in lines if 16 < len(line) < 36 and "[" not in line)
    molecules = map(Chem.MolFromSmiles, small)
    for smiles, start in {Chem.MolToSmiles(m): m for m in molecules if m}.items():
        chance = random.Random(smiles)
        present = [name for name in GROUPS if edited(start, name, "H")]
        if len(present) < 2:
            continue
        old = chance.choice(present)
        end = edited(start, old, new := chance.choice([name for name in GROUPS if name != old]))
        moved = {name: by for name in PROPERTIES if abs(by := change(name, start, end)) >= 1}
        chosen = chance.sample(list(moved), min(2, len(moved)))
        aims = {name: 1 if moved[name] > 0 else -1 for name in chosen}
        task = {"smiles": smiles, "groups": present, "aims": aims, "edit": {"old": old, "new": new}}
        if len(aims) == 2 and grade(task, end).outcome:
            yield task


def env(task: dict[str, Any]) -> ToolEnv:
    molecule = Chem.MolFromSmiles(task["smiles"])

    def swap(old: str, new: str) -> str:
        """Replace a ring's group by H, OH, NH2, Cl, CH3 or OCH3."""
        nonlocal molecule
        if not ({old, new} <= GROUPS.keys() and (result := edited(molecule, old, new))):
            return "No such group."
        molecule = result
        return "Met." if grade(task, molecule).outcome else "Not met."

    aims = (f"{'raise' if sign > 0 else 'lower'} {name}" for name, sign in task["aims"].items())
    prompt = f"{task['smiles']} has {', '.join(task['groups'])}. Please {' and '.join(aims)}."
    return ToolEnv(prompt, [swap], outcome=lambda _: grade(task, molecule), unfinished_cost=0.2)


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    env=env,
    tasks=list(make_tasks()),
    eval_share=0.35,
    demonstrator=lambda task: [ToolCall("swap", task["edit"]), "Done."],
    imitation_examples=96,
    imitation_batch_size=4,
    imitation_learning_rate=1e-3,
    updates=16,
    tasks_per_update=10,
    group_size=6,
    learning_rate=5e-5,
    max_turns=3,
    max_turn_tokens=48,
)
