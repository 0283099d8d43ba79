"""The default agent, and the parts that it is made of."""
