"""The fixed prompts that drafting is timed on."""

MIXED = (
    "Write a Python function that checks whether a number is prime.",
    "Why is the sky blue?",
    "A train travels 180 km in 2.5 hours. What is its average speed? Work it out step by step.",
    "Write a short story about a lighthouse keeper.",
    "Write an email to a colleague that asks to move our meeting from Tuesday to Thursday.",
    "List the planets of the solar system, with one fact about each.",
)

REWRITE = """\
Rewrite this text with its spelling mistakes corrected. Change nothing else.

The town stands where the river leaves the hills, and for most of its history it lived by the \
brigde. Farmers from the upper valley paid a toll to bring their sheep across, and merchents from \
the coast paid another to take salt and cloth the other way. The money built a church, a market hall \
and a school, all of the same grey stone. \
When the railway came, it followed the far bank and never crossed. Within ten years the market had \
moved to the new station, four miles downstream, and half the shops in the high street had closed. \
Young people left to work in the factorys, and those who stayed went back to keeping bees and \
mending nets. A visiter of that time wrote that he had walked from one end of the place to the other \
without meeting anybody but a dog."""
