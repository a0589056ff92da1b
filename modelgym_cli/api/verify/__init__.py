"""`verify`: runs the source graph, the rewritten graph and the engine on the same inputs, and says which is wrong.

`check.run_check` is the outline. It plans the inputs (`cases`), works out what a right engine should give
(`expectation`), runs every stage on every case (`comparison`), judges the stages (`stages`), and on request bisects
the graph for the fault (`locate`).
"""
