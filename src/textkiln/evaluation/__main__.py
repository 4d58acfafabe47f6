from textkiln.cluster.rank import main

main("textkiln.evaluation.job")
