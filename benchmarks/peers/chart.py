"""The README's picture of the comparison."""

from matplotlib.figure import Figure

PANELS = {"seconds_per_round": "Seconds a round", "server_peak_mib": "The server's peak, MiB"}
COLOURS = {"fedlane": "#0b6bcb", "bare TCP": "#c5cad1"}


def draw(results, title, path):
    """`results` maps a number of sites to each system's figures."""
    figure = Figure(figsize=(9, 1.2 + 1.2 * len(results)), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
    for axes, (key, label) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        row, ticks = 0, {}
        for sites, systems in results.items():
            for system, figures in systems.items():
                if system == "bare TCP" and key == "server_peak_mib":
                    continue
                value = figures[key]
                bars = axes.barh(row, value, color=COLOURS.get(system, "#7b8591"))
                axes.bar_label(
                    bars, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}"], padding=3
                )
                ticks[row], row = f"{system}, {sites} sites", row + 1
            row += 0.6
        axes.set(title=label, yticks=list(ticks), yticklabels=ticks.values(), xticks=[])
        axes.invert_yaxis()
        axes.margins(x=0.14)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
