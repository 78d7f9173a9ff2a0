"""What the words of the TUI and the HTML page mean."""

TERMS = {
    "reference": "What is right: the same model in float64, or the original that --reference names.",
    "fault": "A node that breaks the outputs by itself. Those of one cause and source line are one kind.",
    "culprit": "The fault that does most harm. If only noise fails, a node that makes most of it.",
    "noise": "The ordinary roundings that are left when the faults are cured.",
    "effect": "The outputs' error from one node alone, from a run or estimated from derivatives.",
    "share": "A node's squared effect over the sum of them all. Shares add up by module. ? is unknown.",
    "error": "|got - right| / |right| of a whole tensor (its relative L2 error), without masks. "
    "A module's is that of its last tensor. - is not measured.",
    "limit": "The relative error that the outputs may have or, under a metric such as KL, the format's usual one. "
    "An inner tensor may exceed it and do no harm.",
    "at worst": "The largest |got - right| / (|right| + the tensor's typical size) of any element.",
    "local": "The part of that worst error that the node adds. The rest is inherited.",
    "gain": "The inherited error over that of the worst input.",
    "crossing": "A node with an element outside the tolerance, whose producers have none.",
    "shows it": "The later node that turns a fault's error into the failure.",
    "ULPs": "Units in the last place: steps between neighbouring values of a format.",
    "probe": "A run of the model as tested up to a node, and in float64 after it.",
    "quantised": "Stored as integer codes, one step apart. Values beyond their range are clipped.",
    "SQNR": "Signal to quantisation noise. 20 dB is an error of 10%, and 40 dB one of 1%.",
    "KL": "How far the probabilities of the next token are from the right ones. 0 is no change.",
    "margin": "How far the right token's logit is above the next best. A small margin is a near tie.",
}
