"""Twelve model-written wordings of each instruction of benchmarks/scene.py. Every third is held out."""

WORDINGS = {
    "open_drawer": (
        "open the drawer", "pull the drawer open", "slide the drawer out",
        "pull out the drawer", "please open up the drawer", "get the drawer open",
        "grab the handle and open the drawer", "draw the drawer out", "can you open that drawer",
        "make sure the drawer is open", "tug the drawer towards you", "pull on the drawer until it opens",
    ),
    "close_drawer": (
        "close the drawer", "push the drawer shut", "slide the drawer in",
        "push in the drawer", "please shut the drawer", "get the drawer closed",
        "grab the handle and close the drawer", "shove the drawer back in", "can you close that drawer",
        "make sure the drawer is shut", "press the drawer away from you", "push on the drawer until it closes",
    ),
    "open_window": (
        "open the window", "slide the window open", "let some air in through the window",
        "pull the window open", "please open up the window", "get the window open",
        "grab the handle and open the window", "move the pane to open the window", "can you open that window",
        "make sure the window is open", "open the window wide", "slide the window until it opens",
    ),
    "close_window": (
        "close the window", "slide the window shut", "keep the draught out of the window",
        "pull the window closed", "please shut the window", "get the window closed",
        "grab the handle and close the window", "move the pane to shut the window", "can you close that window",
        "make sure the window is shut", "close the window fully", "slide the window until it closes",
    ),
    "left_button": (
        "press the left button", "push the button on the left", "hit the left button",
        "tap the left-hand button", "please push the left button", "click the button to the left",
        "push down on the left button", "press the leftmost button", "can you press the button on the left side",
        "activate the left switch", "give the left button a press", "poke the left one of the buttons",
    ),
    "right_button": (
        "press the right button", "push the button on the right", "hit the right button",
        "tap the right-hand button", "please push the right button", "click the button to the right",
        "push down on the right button", "press the rightmost button", "can you press the button on the right side",
        "activate the right switch", "give the right button a press", "poke the right one of the buttons",
    ),
    "lift_cube": (
        "lift the cube", "pick up the cube", "raise the block",
        "pick the block up", "please lift the red block", "grab the cube and lift it",
        "take the cube off the table", "hold the cube up in the air", "can you pick up that block",
        "grasp the block and raise it", "hoist the cube", "get the little box off the ground",
    ),
}  # fmt: skip


def wordings_of(task: str, unseen: bool) -> list[str]:
    return [text for number, text in enumerate(WORDINGS[task]) if (number % 3 == 2) == unseen]
