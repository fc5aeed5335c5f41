"""What can be done to galleries. It knows no message or transport.

`engine.Engine` is the way in, and `values` has the types of its arguments and answers.
"""
