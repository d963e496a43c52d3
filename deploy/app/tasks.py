"""The app that compose.yaml runs until it is given yours."""

from jobyard import App

app = App()


@app.task
def add(a: int, b: int) -> int:
    return a + b
