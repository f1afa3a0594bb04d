// The scorecard. Whatever it holds is shrunk to fit one page.
#let data = json("data.json")
#set document(title: "RED scorecard")
#set page(paper: "a4", margin: 1.6cm, flipped: data.columns.len() > 6)
#set text(size: 9pt)

#let lines = data.rows.enumerate().map(((i, row)) => {
  let first = i == 0 or data.rows.at(i - 1).at(0) != row.at(0)
  (if first { (table.hline(stroke: 0.4pt), strong(row.at(0))) } else { ("",) }) + row.slice(1)
})
#let body = [
  #text(16pt)[*RED scorecard*]

  #data.notes.at(0)

  #table(
    columns: (auto, auto, auto) + (1fr,) * (data.columns.len() - 3), stroke: none, inset: (x: 4pt, y: 3pt),
    table.hline(), ..data.columns.map(strong), ..lines.flatten(), table.hline(),
  )

  #if data.notes.len() > 1 [
    *Warnings*
    #list(..data.notes.slice(1))
  ]

  #text(8pt, fill: luma(30%))[
    Brackets are 95% intervals. AUC is the area under the ROC curve, and each generator is ranked against all
    photographs; "unseen" marks one that the detector was not trained on. A corruption is applied to the whole picture at five
    severities, and a picture whose face is then not found is scored whole. An epsilon of 1/255 lets an attack change each
    pixel by one grey level. A gap is the highest subgroup's false-positive rate (FPR) or false-negative rate (FNR) minus the lowest's.
    Explainability Fidelity (EF) is the correlation of a heatmap with a generated region blended
    into a photograph, counting a blank map as 0. It means something only above its two controls. Deletion is the area
    under the probability of Fake as the hottest pixels are blurred away, so lower is better. Speed is of the network alone.
  ]
]
#layout(page => {
  let zoom = range(100, 5, step: -3).map(n => n / 100).find(z => z * measure(body, width: page.width / z).height <= page.height)
  place(scale(zoom * 100%, origin: top + left, reflow: true, block(width: page.width / zoom, body)))
})
