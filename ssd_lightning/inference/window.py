"""A window that shows frames as they come."""

from collections.abc import Callable

import cv2
import numpy as np
from PIL import Image

from ssd_lightning.errors import UserError

_LARGEST_SHARE = 0.9  # of the screen's width and height


class Window:
    """Shows one image after another. Closing it, or pressing Q or Escape, calls `on_close`."""

    def __init__(self, title: str, on_close: Callable[[], None]) -> None:
        try:
            import tkinter

            from PIL import ImageTk
        except ImportError:
            raise UserError("show=true needs Python's tkinter: install it (Debian calls it python3-tk).") from None
        try:
            self._root = tkinter.Tk()
        except tkinter.TclError as error:
            raise UserError(f"show=true needs a display ({error}): run it on a desktop, or remove it.") from None
        self._root.title(title)
        self._root.protocol("WM_DELETE_WINDOW", on_close)
        for key in ("q", "<Escape>"):
            self._root.bind(key, lambda _: on_close())
        self._label = tkinter.Label(self._root, borderwidth=0)
        self._label.pack()
        self._photo: ImageTk.PhotoImage | None = None  # Tk shows it only while Python holds it

    def show(self, pixels: np.ndarray) -> None:
        """Shows RGB pixels, shrunk if they would not fit on the screen."""
        from PIL import ImageTk

        height, width = pixels.shape[:2]
        scale = _LARGEST_SHARE * min(self._root.winfo_screenheight() / height, self._root.winfo_screenwidth() / width)
        if scale < 1:
            pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        photo = ImageTk.PhotoImage(Image.fromarray(pixels), master=self._root)
        self._label.configure(image=photo)
        self._photo = photo
        self._root.update()

    def close(self) -> None:
        self._photo = None
        self._root.destroy()
