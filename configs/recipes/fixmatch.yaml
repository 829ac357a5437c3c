# FixMatch at the sizes of the SupCon-MPL paper, and with its optimizer, so that only the method differs.
extends: supcon
method: {name: fixmatch}
optimizer: {average: 0.999}
