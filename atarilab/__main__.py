"""`python -m atarilab`."""

from atarilab import launcher

if __name__ == "__main__":
    launcher.main(name="python -m atarilab")
