"""`rlhf recipes`"""

from rlhf.recipe.shipped import shipped_recipes


def run() -> None:
    recipes = shipped_recipes()
    width = max(map(len, recipes))
    for name, recipe in recipes.items():
        purpose, hardware = recipe.header()
        print(f"{name:<{width}}  {purpose} [{hardware}]")
