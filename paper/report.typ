// The report. Every number is read from results/, or from a table that was made from it.
// A section appears only if the results hold it.
#let contents = json("contents.json")
#let rows(name) = if name in contents.results { csv("results/" + name + ".csv", row-type: dictionary) } else { () }
#let runs = rows("runs")
#let demo = runs.all(run => run.data == "demo")
#let findings = json("results/findings.json")
#let published = json("published.json")

#let fixed(value, digits) = str(calc.round(float(value), digits: digits))
#let percent(value, digits: 1) = fixed(100 * float(value), digits) + "%"
#let find(name, ..expected) = rows(name).find(row => expected.named().pairs().all(((k, v)) => row.at(k) == v))
#let test(model, attack, eps: "0") = find("robustness", model: model, attack: attack, eps: eps)
#let study(name) = runs.filter(run => run.study == name and run.not_run == "").map(run => run.model)
#let interval(row) = [#percent(row.accuracy) (95% interval #percent(row.accuracy_low) to #percent(row.accuracy_high))]

#let named(model) = contents.titles.at(model, default: model)

// Several tables with the same columns are set as one, with a rule between them.
#let show-table(names, caption, keep: row => true, without: ()) = {
  let parts = (names,).flatten().filter(name => name in contents.tables).map(name => json(name + ".json"))
  if parts.len() == 0 { return }
  let shown = parts.at(0).columns.enumerate().filter(((_, name)) => name not in without).map(((i, _)) => i)
  let cells(row) = shown.map(i => row.at(i))
  set text(size: 7.5pt)
  set par(justify: false)
  show figure: set block(breakable: parts.map(part => part.data.filter(keep).len()).sum() > 30)
  figure(
    table(
      columns: shown.len(), stroke: none, inset: (x: 3.5pt, y: 2.5pt), align: left,
      table.hline(), table.header(..cells(parts.at(0).columns).map(strong)),
      ..parts.map(part => (table.hline(stroke: 0.4pt), part.data.filter(keep).map(cells))).flatten(), table.hline(),
    ),
    caption: caption,
  )
}
#let sources = (
  paper: [_Adversarial Robustness and Explainability in AI-Generated Face Detection._ The paper that this report replicates.],
  xception: [F. Chollet. Xception: deep learning with depthwise separable convolutions. _CVPR_, 2017.],
  resnet: [K. He, X. Zhang, S. Ren and J. Sun. Deep residual learning for image recognition. _CVPR_, 2016.],
  vit: [A. Dosovitskiy et al. An image is worth 16×16 words: transformers for image recognition at scale. _ICLR_, 2021.],
  efficientnet: [M. Tan and Q. Le. EfficientNet: rethinking model scaling for convolutional neural networks. _ICML_, 2019.],
  fgsm: [I. Goodfellow, J. Shlens and C. Szegedy. Explaining and harnessing adversarial examples. _ICLR_, 2015.],
  pgd: [A. Madry, A. Makelov, L. Schmidt, D. Tsipras and A. Vladu. Towards deep learning models resistant to adversarial attacks. _ICLR_, 2018.],
  apgd: [F. Croce and M. Hein. Reliable evaluation of adversarial robustness with an ensemble of diverse parameter-free attacks. _ICML_, 2020.],
  square: [M. Andriushchenko, F. Croce, N. Flammarion and M. Hein. Square attack: a query-efficient black-box adversarial attack via random search. _ECCV_, 2020.],
  fast: [E. Wong, L. Rice and J. Z. Kolter. Fast is better than free: revisiting adversarial training. _ICLR_, 2020.],
  gradcam: [R. Selvaraju et al. Grad-CAM: visual explanations from deep networks via gradient-based localization. _ICCV_, 2017.],
  rollout: [S. Abnar and W. Zuidema. Quantifying attention flow in transformers. _ACL_, 2020.],
)
#let see(key) = [\[#(sources.keys().position(name => name == key) + 1)\]]
#let show-figure(name, caption, width: 80%) = if name in contents.figures {
  figure(image(name + ".png", width: width), caption: caption)
}

#set document(title: "RED: a replication")
#set page(paper: "a4", margin: (x: 2cm, y: 1.8cm), numbering: "1", header: if demo { align(center)[*Demo data: drawn faces. These numbers say nothing about real detectors.*] })
#set text(size: 10pt)
#set par(justify: true)
#set heading(numbering: "1")
#show figure.where(kind: table): set figure.caption(position: top)
#show figure.caption: it => block(sticky: it.kind == table, text(size: 9pt, it))

#align(center)[
  #text(16pt)[*RED: a replication, and what the paper leaves unmeasured*]

  A companion to _Adversarial Robustness and Explainability in AI-Generated Face Detection_
]

#let worst(name, eps) = find(name, family: "all", eps: eps)
#let find-evasion(model, eps) = find("evasion", model: model, family: "all", eps: eps)
// The total over one kind of image in one part of the card, for the model that was calibrated last.
#let card = rows("card")
#let find-total(part, kind) = card.find(row => (
  row.model == card.last().model and row.at("is_total", default: "") == "True" and row.part == part and row.kind == kind
))
#let unseen = find-total("unseen", "generated")

#pad(x: 1.2cm, y: 0.4cm, text(size: 9.5pt)[
  *Abstract.* We repeat the paper's experiment on detecting generated faces, and measure the robustness and the
  explanation fidelity that it only defines.
  #{
    let (ours, theirs) = (find("table2", model: "resnet50"), published.find(row => row.model == "resnet50"))
    if ours != none and ours.accuracy != "" [
      ResNet-50 reaches #percent(ours.accuracy) validation accuracy, where the paper reports #percent(theirs.accuracy).
    ]
    let (jpeg, attacked) = (test("resnet50", "jpeg75"), test("resnet50", "worst", eps: "0.5"))
    if jpeg != none [On test images it scores #percent(test("resnet50", "none").accuracy), and #percent(jpeg.accuracy) once they are saved as JPEG. ]
    if attacked != none [A perturbation of 0.5/255 in the $L_oo$ norm leaves #percent(attacked.accuracy). ]
    let (own, blob) = (find("fidelity", model: "resnet50", images: "blend"), find("fidelity", model: "resnet50", images: "blend", map: "blob"))
    if own != none and own.ef != "" [
      Its heatmaps correlate with a forged region at #fixed(own.ef, 2), and a fixed blob in the centre at #fixed(blob.ef, 2).
    ]
    if unseen != none and unseen.auc != "" [A detector that we calibrate has a mean AUC of #fixed(unseen.auc, 2) on generated faces from sources that it never saw. ]
    let (two, new) = (worst("attacks_stylegan", "2"), worst("attacks_unseen", "2"))
    if two != none [
      On FFHQ against StyleGAN, our adversarially trained model is correct on #percent(two.clean_accuracy) of clean images and on
      #percent(two.accuracy) under FGSM and PGD at $epsilon$ = 2/255#if new != none [\; on unseen sources it keeps #percent(new.accuracy)].
    ]
    let (alone, both) = (find-evasion("detector alone", "2"), find-evasion("with the robust model", "2"))
    if both != none [
      As a secondary model it lowers the fraction of generated faces that such an attack makes pass as real from #percent(alone.real) to #percent(both.real).
    ]
  }
])

= Introduction

The paper #see("paper") fine-tunes three ImageNet models to tell photographs of faces from generated ones, and reports
their validation accuracy. It defines an index of robustness and a measure of explanation fidelity, but gives a value
for neither. This report repeats its experiment on #findings.counts.real real and #findings.counts.fake fake images
(#findings.splits.train for training, #findings.splits.val for validation and #findings.splits.test for testing)
and measures the rest. Numbers marked "paper" are the paper's; all others come from the runs that
`results/provenance.csv` lists with their commands and hardware.
#if findings.metadata_accuracy != none [
  File metadata alone gives #percent(findings.metadata_accuracy) on these images, against
  #percent(findings.majority) by guessing#if findings.shortcut [: *a shortcut, which flatters every accuracy below*].
]

= Method

*Models.* The paper's are Xception #see("xception"), ResNet-50 #see("resnet") and ViT-B/16 #see("vit"), each with a new linear
head. Where we go beyond it, we mostly use the much smaller EfficientNet-B0 #see("efficientnet"), or B0 for short.

*Attacks.* The attacker has white-box access and may add a perturbation of $L_oo$ norm at most $epsilon$, which we give in units of 1/255. FGSM #see("fgsm")
takes one step along the sign of the loss's gradient, and PGD #see("pgd") takes ten short ones. Where a table names them,
100 steps of APGD #see("apgd") and 1,000 queries of the gradient-free Square attack #see("square") follow. Adversarial training
minimises $L_"ce" + lambda_1 L_"adv" + lambda_2 L_"cons"$, the paper's equation 4, with a single-step attack from a random
start #see("fast") whose $epsilon$ rises slowly from zero.

*Heatmaps.* We use Grad-CAM #see("gradcam") for a CNN and attention rollout #see("rollout") for a ViT. A model that was trained
with a loss at every location of its feature map shows its own probability there.

*Statistics.* Recipes, epochs and thresholds are chosen on validation images. Brackets hold 95% intervals, and AUC is the area
under the ROC curve.

#if "table2" in contents.tables [
  = The paper's claims

  #for claim in published {
    let ours = rows("table2").find(row => row.model == claim.model)
    if ours != none [
      - *#named(claim.model) reaches #percent(claim.accuracy, digits: 2) (paper).*
        #if ours.accuracy == "" [We could not run it; `results/runs.csv` gives the reason.] else {
          let gap = 100 * (float(ours.accuracy) - claim.accuracy)
          [#if demo [Demo] else [Ours]: #percent(ours.accuracy, digits: 2) at epoch #ours.best_epoch]
          if demo [.] else if calc.abs(gap) <= 2 [, within two points: reproduced.] else [,
            #fixed(calc.abs(gap), 1) points #if gap < 0 [lower] else [higher]: not reproduced on these images.]
        }
    ]
  }
  #if study("spread").len() > 0 {
    let seeds = runs.filter(run => run.model in study("spread") + ("resnet50",) and run.not_run == "")
    let accuracies = seeds.map(run => float(find("history", model: run.model, best: "True").accuracy)).sorted()
    let theirs = published.find(row => row.model == "resnet50").accuracy
    [- *Is the paper's ResNet-50 within our spread?* #if accuracies.first() <= theirs and theirs <= accuracies.last() [Yes.] else [No.]
      With #accuracies.len() seeds, on one split, our best validation accuracies are
      #accuracies.map(value => percent(value, digits: 2)).join(", ", last: " and ").]
  }
  #if "xception_scratch" in study("main") [
    - *Xception from a random start* reaches #percent(find("table2", model: "xception_scratch").accuracy, digits: 2). Without its
      ImageNet weights, it says nothing for or against the paper's Xception.
  ]
  #if "vit_ti16" in study("main") [
    - *ViT-Ti/16* is not in the paper. It is a fifteenth of the size of ViT-B/16, and reaches
      #percent(find("table2", model: "vit_ti16").accuracy, digits: 2) under the same recipe.
  ]
  #for model in study("vit") {
    let (best, run) = (find("history", model: model, best: "True"), find("runs", model: model))
    let before = rows("history").filter(row => row.model == "vit_b16")
    if before.len() > 0 {
      let gain = float(best.accuracy) - float(find("history", model: "vit_b16", best: "True").accuracy)
      [- *Is ViT's result a fault of the recipe?* #if gain > 0.1 [Here, yes.] else [These results do not show it.]
        Under Table 1 it gave every image the same answer at #before.filter(row => row.constant == "True").len() of
        #before.len() validations. With a learning rate of #str(float(run.lr)), a warm-up and a cosine decay, the same
        ViT-B/16 reaches #percent(best.accuracy, digits: 2) in #run.epochs epochs. The three changes were made together.]
    }
  }

  #show-table("table1")[Training configuration.]
  #show-table("table2")[Best validation metrics.]
  #grid(
    columns: (1fr, 1fr), gutter: 1em, align: bottom,
    show-figure("figure1", width: 100%)[Best validation accuracy by model.],
    show-figure("figure2", width: 100%)[Validation accuracy by epoch.],
  )
  #let average-caption = [Average heatmaps on test faces. For a CNN they show the evidence for Fake,
    and a blank map, which has none, is left out of the average. For a ViT they show where it attends, whatever its answer.]
  #if "figure3_average" in contents.figures [
    #show-figure("figure3", width: 100%)[Single faces, each with its prediction, its label (GT) and its heatmap.]
    #show-figure("figure3_average", average-caption, width: 75%)
  ] else { show-figure("figure3", average-caption, width: 75%) }
]

#if "main_test" in contents.tables [
  = Common corruptions

  A detector that reads how a file was compressed fails once the file is saved again.
  #for model in study("main") + study("best") {
    let (clean, jpeg) = (test(model, "none"), test(model, "jpeg75"))
    if clean != none and (model == "resnet50" or model in study("best")) [
      #named(model) goes from #percent(clean.accuracy) on the test split to #percent(jpeg.accuracy) at JPEG quality 75,
      where it calls #percent(jpeg.error_real) of the photographs fake.
    ]
  }

  #show-table(("main_test", "spread_test", "best_test", "fidelity_test"))[Test accuracy (%): clean, saved as JPEG of quality 75 and 50, at half
    size, blurred, and with noise.]
  #show-table("main_seeds", keep: row => row.at(1) == "none")[Clean test metrics over seeds.]
]

#if "main_attacks" in contents.tables [
  = Robustness

  An image counts as correct only if it survives every attack named, at that $epsilon$ and at every smaller one.
  The Adversarial Robustness Index (ARI) is robust over clean accuracy. A nearly constant answer has an ARI near 1, so ARI means something only where
  the robust accuracy beats that answer.

  #show-table(("main_attacks", "robust_attacks"), without: ("Note",), keep: row => row.at(2) != "4")[Accuracy under attack. Attacked
    images are a fixed sample of the test split. A constant answer would score 50%.]
  #grid(
    columns: (1fr, 1fr), gutter: 1em,
    show-figure("main_eps", width: 100%)[The paper's models against $epsilon$. FGSM alone can overstate robustness.],
    show-figure("robust_eps", width: 100%)[The adversarially trained model against $epsilon$.],
  )

  #let thorough(model) = rows("robustness").any(row => row.model == model and "square" in row.attacks)
  #for model in study("robust").filter(model => thorough(model) or not study("robust").any(thorough)) {
    let (one, two, eight) = ("1", "2", "8").map(eps => test(model, "worst", eps: eps))
    if none not in (one, two, eight) [
      On #one.n fixed test images, an adversarially trained model is correct on
      #percent(one.clean_accuracy) clean, #interval(one) at 1/255 and #interval(two) at 2/255.
      At the paper's 8/255 it keeps #percent(eight.accuracy).
      #if thorough(model) [These are the worst of FGSM, PGD, 100 steps of APGD and 1,000 Square queries.
      ] else [*These are FGSM and PGD alone: upper bounds, not yet a claim of robustness, which needs APGD and Square too.*]
    ]
  }
  #show-table("ablation_attacks", without: ("Attacks", "Note"))[The terms of equation 4 on a B0 of 128 pixels, one seed each.
    The distilled model is taught by the first.]
  #show-table("dropout_validation", without: ("px", "Epochs"))[Adversarial dropout on validation images. The ablation uses the rate
    that is best under PGD.]
  #show-table("search_validation")[The search for a recipe, on validation images only. PGD is at each run's own $epsilon$.]
  #show-table("transfer")[Transfer: accuracy (%) of each target (columns) on PGD images made for each source (rows).
    #let row = find("transfer")
    #if row != none [There are #row.n images, and $epsilon$ is #row.eps.]]
]

#if "streams_test" in contents.tables [
  = Streams and fusion

  We train each stream briefly by itself, and then fuse those checkpoints. Their backbones are frozen
  unless the fusion is trained jointly. Differences inside the intervals are not evidence.
  #runs.filter(run => run.study == "streams" and run.model in ("cnn", "vit")).map(run => [The #named(run.model) is timm's #raw(run.backbone).]).join(" ")

  #show-table("streams_test")[Test accuracy (%) of each stream and each fusion.]
]

#if "fidelity" in contents.results [
  = Explanations

  Explainability Fidelity (EF) is the correlation of a heatmap with the mask of a blended-in region; a blank map counts as 0. It means
  something only where it beats a centred blob, and its own value on control blends of two photographs.
  Deletion is the area under p_fake as the most salient pixels are blurred away (lower is better). Stability is the
  correlation of a map with the same image's map under PGD, over the images where neither is blank.

  #let shown(value) = if value == "" [none] else { fixed(value, 2) }
  #for model in study("best") + study("fidelity") + study("robust") {
    let (blend, control, fake) = ("blend", "control", "fake").map(kind => find("fidelity", model: model, images: kind))
    let blob = find("fidelity", model: model, images: "blend", map: "blob")
    if blend != none [
      - *#named(model)* calls #percent(blend.called_fake) of the blends fake. Its EF is #shown(blend.ef) on
        #blend.n maps, of which #blend.blank are blank (blob #shown(blob.ef)\; control #shown(control.ef), with #control.blank blank).
    ]
  }

  #let explained(name) = study(name).find(model => find("fidelity", model: model, images: "real") != none)
  #let pair = (explained("robust"), explained("best"))
  #if none not in pair {
    let (real, fake) = ("real", "fake").map(kind => pair.map(model => find("fidelity", model: model, images: kind)))
    let known = real.all(row => row.stability_low != "")
    [*Do robust models have more stable explanations?*
      #if known and float(real.at(0).stability_low) > float(real.at(1).stability_high) [Here, yes.] else [These results do not show it.]]
    for (photos, fakes) in real.zip(fake) [
      The stability of #named(photos.model) on photographs is #shown(photos.stability) (95% interval #shown(photos.stability_low)
      to #shown(photos.stability_high)), and #fakes.stability_n of its maps of #fakes.n fakes survive the attack without going blank.
    ]
    [A stable map need not find the forgery: read it beside EF.]
  }

  #if study("fidelity").len() > 0 [The blend-trained model is also taught where the region lies, on other shapes and
    feathering than those measured here.]

  #let plain = row => row.at(1) in ("real", "fake")
  #show-table("fidelity", keep: row => not plain(row), without: ("Deletion / random", "Stability", "Scrambled"))[Fidelity of the maps
    where the manipulated region is known.]
  #show-table("fidelity", keep: plain, without: ("EF [95%]", "EF blob / random"))[The maps on ordinary test images. Scrambled is
    the correlation with the map of a model whose weights are shuffled, and should be near zero.]
  #show-figure("fidelity", width: 100%)[EF on blends beside its controls, and the deletion and insertion curves.]
]

#if "cross_dataset" in contents.tables [
  = Other data

  A detector may know only the generator that it was trained on. The first table scores each model on every data set that
  was compared. The second asks whether two models differ by more than chance on the same images.

  #show-table("cross_dataset")[Error on each class of each data set, at a threshold of one half.]
  #show-table("mcnemar")[McNemar's test on clean test images.]
]

#if "card" in contents.results [
  = Verdicts on other generators

  A calibrated detector answers "fake", "real" or "unsure"#if "evasion" in contents.results [, and is unsure too where the
  robust model of the next section objects to "real"]. These figures go through the face detector, as a user's
  pictures do.
  #if ("seen", "unseen").any(part => find-total(part, "swapped") != none) [Retouching is untested.] else [Face swaps and retouching are untested.]
  #let kind-titles = (generated: "generated faces", swapped: "face swaps", real: "photographs")
  #for (part, title) in (seen: "that it was trained on", unseen: "that it never saw") {
    let totals = kind-titles.keys().map(kind => find-total(part, kind)).filter(row => row != none)
    if totals.len() > 0 [
      On sources #title, it answers "fake" for
      #totals.map(row => [#percent(row.fake) of #row.n #kind-titles.at(row.kind)]).join(", ", last: " and ").
    ]
  }
  #if unseen != none [Other images of the unseen sources set its thresholds.]

  #show-table(("card_unseen", "card_seen"))[Verdicts on sources that the detector never saw (above the rule), and on new images
    of those that it was trained on.]
  #show-table("card_reposted")[Verdicts on the unseen sources after reposting: two thirds the size, at JPEG 70.]
  #show-table("card_test")[The test split, clean and corrupted. Accuracy counts every image, at a threshold of one half.
    ECE is the expected calibration error.]
]

#if "attacks_stylegan" in contents.tables [
  = A robust secondary model

  The detector above can be made to call any fake real. A second model was therefore trained against attacks of up to 2/255, on inputs of 128
  pixels and on all the detector's generators.

  #show-table(("attacks_stylegan", "attacks_unseen"))[Its accuracy (%) under the worse of FGSM and PGD-10, on FFHQ against StyleGAN
    (above the rule) and on sources that it never saw.]

  #if "evasion" in contents.tables [
    An attacker targets the verdict and not one network. Ours knows both models and all thresholds, perturbs the whole picture
    through the face crop, and saves it as a PNG, which is then judged like any other file.

    #show-table("evasion", keep: row => row.at(1) == "all", without: ("Family",))[Generated test faces that come out "real" (%), by the attack's $epsilon$.]
  ]
]

= Limits

#let missing = runs.filter(run => run.not_run != "").map(run => run.model)
#if missing.len() > 0 [We could not run #missing.map(named).join("; ").]
#let untested = study("main").filter(model => test(model, "none") == none)
#if untested.len() > 0 [For #untested.map(named).join("; ") we have validation results only.]

- The paper does not name its Kaggle set or its size. A gap to its figures may come from the data.
- Training used mixed precision where the hardware had it, which the paper allows but may not have done.
- Unless a table says otherwise, each model was trained once. Intervals cover the choice of test images, not of seeds.
- Attacks give upper bounds on robustness, for perturbations bounded in each pixel. They certify nothing.
- Blends are a stand-in for real manipulations. A high EF on them does not show that a map finds others.
- A detector knows the generators that it was trained on. "Real" means only that it saw no sign of generation.

#heading(numbering: none)[References]

#set text(size: 7.5pt)
#enum(numbering: "[1]", spacing: 0.45em, ..sources.values())
