"""`python train.py --help` lists the options."""

from roadseg.cli import main

if __name__ == "__main__":
    main("train")
