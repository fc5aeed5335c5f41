"""Plain HTTP in front of a server: a client that holds the key, and passes on each caller's token.

`process` runs the application that `routes` declares, with the JSON of `shapes`. A request passes through
`front`, is admitted by `callers`, and has its body read by `bodies` and made a probe by `faces`. `problems`
turns every error into a response.
"""
