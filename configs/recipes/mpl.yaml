# Meta Pseudo Labels with UDA, at the sizes of the SupCon-MPL paper.
extends: supcon-mpl
method: {name: mpl}
