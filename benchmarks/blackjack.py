"""The exact return of an adapter's greedy policy in Blackjack-v1, which is too noisy to judge by sampling.

python benchmarks/blackjack.py runs/blackjack/adapter
"""

from collections.abc import Callable
from contextlib import closing
from functools import cache
from itertools import product
from pathlib import Path
from statistics import mean

import tyro

import ppo_multiturn as ppo
from envs import Pool, contract, make
from envs.run import settings

State = tuple[int, int, int]  # as gymnasium has it: the player's total, the dealer's card, and a usable ace
Hand = tuple[int, bool]  # the sum with every ace as 1, and whether there is an ace
CARDS = (*range(1, 10), 10, 10, 10, 10)  # drawn with replacement
STATES = [(total, card, ace) for ace in (0, 1) for total in range(12 if ace else 4, 22) for card in range(1, 11)]


def draw(hand: Hand, card: int) -> Hand:
    return hand[0] + card, hand[1] or card == 1


def total(hand: Hand) -> int:
    return hand[0] + 10 * (hand[1] and hand[0] <= 11)


@cache
def after_sticking(player: int, dealer: Hand) -> float:
    if total(dealer) < 17:
        return mean(after_sticking(player, draw(dealer, card)) for card in CARDS)
    return 1 if total(dealer) > 21 else (player > total(dealer)) - (player < total(dealer))


def exact_return(hit_chance: Callable[[State], float]) -> float:
    @cache
    def value(hand: Hand, shown: int, natural: bool = False) -> float:
        if total(hand) > 21:
            return -1
        # Sticking on a natural wins, unless the dealer has one too.
        ties = mean({shown, hidden} == {1, 10} for hidden in CARDS)
        stick = 1 - ties if natural else after_sticking(total(hand), (shown, shown == 1))
        chance = hit_chance((total(hand), shown, int(total(hand) > hand[0])))
        return (1 - chance) * stick + chance * mean(value(draw(hand, card), shown) for card in CARDS)

    deals = product(CARDS, repeat=3)
    return mean(value(draw((a, a == 1), b), shown, {a, b} == {1, 10}) for a, b, shown in deals)


def greedy_hits(adapter: Path) -> dict[State, bool]:
    args = settings.parse(ppo.Args, ["--init-adapter", str(adapter), "--env-id", "Blackjack-v1"])
    with closing(Pool(args.env_id, {}, 1, args.seed)) as pool:
        agent = ppo.Agent(ppo.resolve(args, pool))
    if not agent.scoring or agent.args.history_turns:
        raise SystemExit("The table of a policy is exact only if it scores its actions and sees no history.")
    env = make(args.env_id)
    episodes = [contract.start(env, 0) for _ in STATES]
    for episode, state in zip(episodes, STATES, strict=True):
        episode.messages[-1]["content"] = env.get_wrapper_attr("describe")(state)
    answers = agent.act(episodes, ppo.PrefixTree(), greedy=True)
    return {state: reply["content"] == "hit" for state, (_, reply) in zip(STATES, answers, strict=True)}


def main(adapter: Path, /) -> float:
    hits = greedy_hits(adapter)
    print("Where it hits (H). Rows are the player's total, columns the dealer's card.\n        A23456789T")
    for ace, player in sorted({(ace, player) for player, _, ace in STATES}):
        row = "".join("H" if hits[player, card, ace] else "." for card in range(1, 11))
        print(f"{'soft' if ace else 'hard'} {player:2} {row}")
    print(f"Exact return {(result := exact_return(hits.__getitem__)):.4f}; the best possible is -0.0431.")
    return result


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
