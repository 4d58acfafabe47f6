from textkiln.cli import main

main()
