"""Reading back what a plot drew."""

import matplotlib as mpl
import numpy as np


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def lines(ax, name):
    return np.array(next(found for found in ax.collections if found.get_label() == name).get_segments())


def notes(ax):
    return " ".join(" ".join(text.get_text().split()) for text in ax.texts)


def all_text(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.figure.findobj(mpl.text.Text)]


def blocks(ax):
    """Return the features under each block's name. A name stands at the centre of its block."""
    top = next(child for child in ax.child_axes if isinstance(child, mpl.axes._secondary_axes.SecondaryAxis))
    found, start = {}, 0
    for name, centre in zip(ticks(top.xaxis), top.get_xticks(), strict=True):
        stop = round(2 * centre + 1 - start)
        found[name], start = ticks(ax.xaxis)[start:stop], stop
    return found


def dots(ax):
    """Return rows by features: the colours' values, the areas, and a mask of the rings."""
    drawn, shape = ax.collections[0], (len(ax.get_yticks()), len(ax.get_xticks()))
    has_ring = np.zeros(shape, bool)
    has_ring[*np.asarray(ax.collections[1].get_offsets(), int).T[::-1]] = True
    parts = np.asarray(drawn.get_array()), drawn.get_sizes(), has_ring
    return [part.reshape(shape) for part in parts]
