"""The text from which prompts are cut, and on which rounding noise is measured. It is ASCII."""

TEXT = """\
The ferry left the harbour at six, before the fog had lifted. On deck a woman counted crates of \
apples, wrote the total in a small book, and then counted them again. The crossing takes two hours \
in calm weather and nearly four when the wind comes from the north. Nobody on the island minds, \
since the bread and the post arrive on the same boat.

To make a simple soup, soften two onions in butter, add a pound of sliced carrots and enough stock \
to cover them, and let the pot simmer for 25 minutes. Blend until smooth. Taste it before you add \
salt, because the stock may have plenty.

def moving_average(values, width):
    total = sum(values[:width])
    result = [total / width]
    for old, new in zip(values, values[width:]):
        total += new - old
        result.append(total / width)
    return result

Question: A tank holds 240 litres and loses 15 litres an hour. When is it half empty?
Answer: Half of 240 is 120, and 120 divided by 15 is 8, so after eight hours.

Glaciers move because ice deforms under its own weight, and because water at the base lets the \
whole mass slide. As they advance they grind the rock beneath into a fine flour, which later turns \
mountain lakes a milky green. Most valley glaciers have been shrinking for more than a century.

The committee met on Tuesday to discuss the library roof. Three builders had sent estimates, and \
the cheapest could not start until spring. After some argument the members agreed to patch the \
worst leak now, move the maps to the ground floor, and vote again in March.

SELECT name, COUNT(*) AS orders FROM customers JOIN sales USING (id) GROUP BY name;

"Did you lock the gate?" he asked. She looked at the sheep standing in the road, then at him, and \
said that she was no longer sure. They walked down the lane together, arms wide, in no hurry.
"""
