"""Pictures and listings of a program at any stage. See docs/inspecting.md."""

from staticgraph.viz.network import to_networkx
from staticgraph.viz.views import listing, to_dot, to_html, to_svg

__all__ = ["listing", "to_dot", "to_html", "to_networkx", "to_svg"]
