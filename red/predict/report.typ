#let data = json("evidence.json")
#let colours = (fake: rgb("#b3261e"), unsure: rgb("#8a5a00"))
#let max-skipped-names = 100
#let face-side = 4.9cm

// A name is broken between any two characters only if it has a run that is too long for a table cell.
#let breakable(name) = if name.contains(regex("[^ ]{26}")) {
  name.clusters().map(box).join(h(0pt, weak: true) + box())
} else { name }
#let small-print(body) = text(size: 8pt, fill: luma(70), body)
#let verdict(entry, qualifier-size: 1em) = {
  text(fill: colours.at(entry.verdict, default: luma(50)), weight: "bold", entry.verdict)
  if entry.qualifier != "" { text(size: qualifier-size, weight: "regular")[ (#entry.qualifier)] }
}
#let instability(file) = if file.instability != "" { text(fill: colours.unsure, weight: "bold", file.instability) }
#let repetition(file) = if file.same_as != "" [The same picture as #breakable(file.same_as).]
#let fit-image(path, width, height) = context {
  let is-tall = measure(image(path, width: width)).height > height
  if is-tall { image(path, height: height) } else { image(path, width: width) }
}
#let colour-scale = stack(
  spacing: 2pt, image(data.colour_scale, width: 100%, height: 5pt, fit: "stretch"),
  small-print[no sign #h(1fr) strong sign of a fake],
)

#let show-face(face) = block(breakable: false, below: 1.2em, {
  let description = [*Face #face.number,* by its pixels: #verdict(face). #face.sentences.join(" ")]
  if face.heatmap == none {
    grid(columns: (2.2cm, 1fr), gutter: 6pt, image(face.crop), description)
  } else {
    grid(
      columns: (face-side, face-side), column-gutter: 6pt, row-gutter: 3pt,
      image(face.crop), image(face.heatmap), small-print[The face as scored], colour-scale,
    )
    description
  }
})

#let show-metadata(file) = small-print({
  if file.declared not in file.finding [*Declares that it was* #file.declared \ ]
  for (name, value) in file.metadata [*#name* #value \ ]
  if file.verdict != "error" and file.metadata.len() == 0 [The file names no camera and no date. \ ]
  if file.sha256 != "" [*SHA-256* #breakable(file.sha256)]
})

#let show-evidence(file, after-first-frame: none) = {
  set text(size: 9pt)
  set par(spacing: 0.7em, leading: 0.5em)
  if file.summary != "" { block(sticky: true, file.summary) }
  if file.timeline != none { image(file.timeline, width: 100%) }
  if file.frames.len() == 0 { par(show-metadata(file)) + after-first-frame }
  for (index, frame) in file.frames.enumerate() {
    block(breakable: frame.faces.len() > 2, above: 1em, grid(
      columns: (1fr, 2 * face-side + 6pt), gutter: 10pt,
      {
        fit-image(frame.preview, 7cm, face-side)
        if frame.caption != "" { par(strong(frame.caption)) }
        if index == 0 { par(show-metadata(file)) }
      },
      frame.faces.map(show-face).join(),
    ))
    if index == 0 { after-first-frame }
  }
}

#let trust = block(fill: luma(242), spacing: 12pt, inset: 9pt, width: 100%, breakable: false)[
  #set text(size: 9.5pt)
  *How far to trust this.* #data.interpretation

  #data.limits.join(" ")
]

#let skipped = if data.skipped_count > 0 [
  == Not judged
  Skipped as hidden, or as neither a picture nor a video:
  #data.skipped.slice(0, calc.min(max-skipped-names, data.skipped.len())).map(breakable).join([, ])#if (
    data.skipped.len() > max-skipped-names
  ) [, and #(data.skipped.len() - max-skipped-names) more].
]

#let method = [
  == Method
  #set par(spacing: 0.8em, leading: 0.5em)
  #for paragraph in data.method { par(small-print(paragraph)) }
]

#set document(title: data.title)
#set page(paper: "a4", margin: 1.8cm, numbering: "1 / 1")
#set text(size: 10pt)
#show heading.where(level: 3): set text(size: 10.5pt)
#show link: it => if type(it.dest) == str { underline(it) } else { it }

= #data.title

#data.date
#if data.analyst != "" [ · *Analyst:* #data.analyst]
#if data.source_url != "" [
  \ *Source:* #if data.source_link == none { breakable(data.source_url) } else { link(data.source_link, breakable(data.source_url)) }
]
#if data.note != "" [\ *Case note:* #data.note]

#if data.files.len() == 1 {
  let file = data.files.first()
  par(text(size: 15pt, weight: "bold", file.finding))
  par[#breakable(file.path): #verdict(file). #instability(file)]
  show-evidence(file, after-first-frame: trust)
  skipped
  method
} else {
  par(text(size: 15pt, weight: "bold", data.finding))
  par[
    #data.counts.map(group => [#group.count #verdict(group)]).join([, ]).
    #if data.skipped_count > 0 [#data.skipped_count more skipped, and listed after the table.]
  ]
  if data.lead != none {
    grid(
      columns: (auto, 1fr), gutter: 12pt, fit-image(data.lead.frames.first().preview, 8cm, 5.2cm),
      [
        #small-print[The most suspect file] \
        *#breakable(data.lead.path):* #verdict(data.lead)

        #text(size: 12pt, data.lead.finding)

        #instability(data.lead)
      ],
    )
  }
  trust

  [== All files, the most suspect first]
  let files = data.files.enumerate(start: 1)
  let target(number) = label("file-" + str(number))
  {
    set text(size: 9pt)
    set par(leading: 0.45em)
    set table.cell(breakable: false)
    table(
      columns: (auto, 0.9cm, 1fr, 3.3cm, 1.6fr, auto), inset: (x: 3pt, y: 3pt), align: horizon,
      stroke: (bottom: 0.4pt + luma(200), rest: none),
      table.header([], [], [*File*], [*Verdict*], [*Note*], [*Page*]),
      ..files.map(((number, file)) => (
        [#number], table.cell(inset: 1pt, if file.thumbnail != none { image(file.thumbnail) }),
        breakable(file.path), verdict(file, qualifier-size: 0.85em),
        [#instability(file) #file.note #repetition(file)],
        align(right, context link(target(number), str(locate(target(number)).page()))),
      )).flatten(),
    )
  }
  skipped
  method

  for (number, file) in files {
    let is-long = file.frames.len() > 1 or file.frames.any(frame => frame.faces.len() > 2)
    block(breakable: is-long, above: 1.4em, stroke: (top: 0.5pt), inset: (top: 7pt), width: 100%)[
      #heading(level: 3)[#number. #breakable(file.path): #verdict(file)] #target(number)
      #block(sticky: file.frames.len() > 0)[#file.finding #instability(file) #repetition(file)]
      #show-evidence(file)
    ]
  }
}
