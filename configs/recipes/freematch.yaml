# FreeMatch at the sizes of the SupCon-MPL paper, and with its optimizer, so that only the method differs.
extends: supcon
method: {name: freematch}
optimizer: {average: 0.999}
