"""`python predict.py --help` lists the options."""

from roadseg.cli.main import main

if __name__ == "__main__":
    main("predict")
