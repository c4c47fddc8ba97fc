"""`tinyfuse serve`: OpenAI's API in front of a model's schedulers. app.py has the routes."""
