"""From a graph to a plan: specialising, folding, fusing, and laying out memory."""
