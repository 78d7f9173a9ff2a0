"""Texts for the benchmark of quantising, written for it."""

PROMPTS = [
    "The old lighthouse keeper climbed the stairs each evening, and",
    "Photosynthesis is the process by which green plants",
    "In 1789, the people of Paris stormed the Bastille because",
    "To make a good loaf of bread, you first need to",
    "The central bank raised interest rates on Tuesday, citing",
    "def merge_sort(items):",
    "Dear Ms. Alvarez, thank you for your letter about the",
    "The best way to train for a marathon is",
    "Jupiter is the largest planet in the solar system. Its moons",
    '"I never wanted to come here," she said, looking at',
    "A doctor who suspects an infection will usually",
    "The main difference between a violin and a viola is",
]

PROSE = [
    (
        "It was the best of times, it was the worst of times, and nobody in the village could remember a winter so "
        "long. The river froze in November, and by January the farmers were driving their carts across it to reach "
        "the market town on the other side. Children skated to school, and the miller, who had nothing to grind, "
        "took up carving wooden toys."
    ),
    (
        "The Roman Empire reached its greatest extent under Trajan, when it stretched from Britain to the Persian "
        "Gulf. Governing such a territory required roads, a common currency and a professional army, but above all "
        "it depended on local elites who collected taxes and kept order in exchange for citizenship and status."
    ),
    (
        "Vaccines work by showing the immune system a harmless piece of a germ. White blood cells learn to "
        "recognise it, and some of them remain in the body for years. When the real germ arrives, these memory "
        "cells multiply quickly and produce antibodies before the infection can take hold."
    ),
    (
        "The company said on Monday that it would close two factories and cut about four thousand jobs, as demand "
        "for its washing machines continued to fall in Europe. Shares rose three percent after the announcement. "
        "Union leaders called the decision short-sighted and promised to fight it."
    ),
]

ANSWERS = {
    "Why is the sky blue?": "Air scatters blue light more strongly than red, so blue reaches us from all over the sky.",
    "What causes the tides?": "The pull of the Moon and the Sun raises the sea twice a day along most coasts.",
    "How far away is the Moon?": "The Moon circles the Earth at about 384,000 kilometres, and light takes a second.",
    "Why does ice float?": "Water expands as it freezes, so ice is less dense than the sea or the lake beneath it.",
    "How do clouds form?": "Moist air cools as it rises into the sky, and its water condenses into tiny drops.",
    "What is the Sun made of?": "The Sun is mostly hydrogen and helium, and its light comes from fusion in its core.",
    "How long should I boil an egg?": "Six minutes in boiling water leave the yolk soft, and ten make the egg hard.",
    "What makes bread rise?": "Yeast feeds on the flour and gives off a gas, which the dough traps as it bakes.",
    "How do I cook rice?": "Rinse the rice, add twice as much water, and simmer it under a lid for fifteen minutes.",
    "How is cheese made?": "Milk is curdled with rennet, and the curds are then salted, pressed and left to ripen.",
    "What goes into pancakes?": "Whisk flour, eggs and milk into a thin batter, and cook it in a hot buttered pan.",
    "How do I make good tea?": "Pour boiling water over the leaves, wait four minutes, and add milk if you like.",
    "What is inflation?": "Inflation is a general rise in prices, which means that the same money buys less.",
    "What does a central bank do?": "It issues a country's money and sets interest rates to keep prices steady.",
    "How does a mortgage work?": "A bank lends the price of a house, and is paid back with interest over decades.",
    "What is a share?": "A share is a small part of a company, and its owner gets a part of the profit each year.",
    "Why do governments borrow?": "When taxes bring in less than it spends, a country sells bonds that pay interest.",
    "What is a pension?": "Workers and their company put money aside each month, to be paid out in old age.",
    "When did Rome fall?": "The last emperor in the west lost his throne in 476, after a century of invasions.",
    "Who built the pyramids?": "Paid Egyptian workers built them as tombs for their kings, some 4,500 years ago.",
    "Who invented printing?": "China printed from blocks for centuries before Gutenberg cast metal type around 1450.",
    "What was the Silk Road?": "A web of trade routes carried silk, spices and ideas between China and Rome.",
    "Why was the Great Wall built?": "The emperors of China built walls to keep out invasions from the north.",
    "Who were the Vikings?": "Sailors from the north who raided, traded and settled in Europe from the eighth century.",
    "How do bees make honey?": "Bees gather nectar from flowers, and dry it in the comb by fanning their wings.",
    "Why do birds migrate?": "Many birds fly south in autumn, because insects and seeds are scarce in winter.",
    "What do whales eat?": "The largest whales sieve krill from the sea, and those with teeth hunt fish and squid.",
    "Why do bears hibernate?": "Food is scarce in winter, so bears sleep in a den and live off their fat.",
    "How do fish breathe?": "Water flows over their gills, which take up the oxygen that is dissolved in it.",
    "How do bats find insects?": "Bats call as they fly at night, and hear the echo from the wings of their prey.",
}
"""Each six in a row share a subject."""


def pairs(questions):
    """Each of these questions, by its number, with the six answers on its subject."""
    asked, answers = list(ANSWERS), list(ANSWERS.values())
    return [(asked[number], answer) for number in questions for answer in answers[number // 6 * 6 :][:6]]
