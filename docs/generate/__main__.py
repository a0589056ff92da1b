from docs.generate import FOLDER, PAGES, regenerated

for name in PAGES:
    (FOLDER / name).write_text(regenerated(name))
