"""What the data does not show: long inputs, rows of a table and branches that it never reaches.

A search can only cure what fails on the data. `precautions` reads the rest from the graph, and `reach` says what is
left untried.
"""
