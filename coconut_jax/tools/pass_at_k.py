"""The plot of `eval --samples`: pass@k over k, beside the vote and its controls."""

from matplotlib.figure import Figure

from coconut_jax.inference.sampling import SAMPLERS
from coconut_jax.run.results import Score
from coconut_jax.runtime.plotting import escape_label, get_series_style


def plot_pass_at_k(score: Score) -> Figure:
    votes, figure = score["sampling"], Figure(figsize=(6.5, 4), layout="constrained")
    axes, k_values = figure.subplots(), list(map(int, votes["vote"]["pass_at"]))
    curves = {
        f"pass@k, sampler {votes['sampled']}": votes["vote"],
        "pass@k, only the answer sampled": votes["answer_only"],
    }
    for index, (label, vote) in enumerate(curves.items()):
        rates = [100 * rate for rate in vote["pass_at"].values()]
        axes.plot(k_values, rates, label=label, **get_series_style(index))
    axes.axhline(100 * votes["greedy"]["accuracy"], color="black", linestyle=":", label="greedy")
    axes.plot(votes["samples"], 100 * score["accuracy"], "D", color="black", label="majority vote")
    axes.set_xscale("log", base=2)
    axes.set_xticks(k_values, list(map(str, k_values)))
    axes.set(xlabel="samples, k", ylabel="questions solved (%)", ylim=(-2, 102))
    title = f"{score['method']} on {score['title']}, temperature {votes['temperature']:g}"
    sampler = f"sampler {votes['sampled']}: {SAMPLERS[votes['sampled']]}"
    axes.set_title(f"{escape_label(title)}\n{sampler}", fontsize=10)
    axes.legend(fontsize="small")
    axes.grid(color="0.9")
    return figure
