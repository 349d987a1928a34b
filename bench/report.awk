# Checks one row's samples against its targets. Prints a Markdown line for each target, and appends
# it as TSV to the file named by `results`. A unit that ends in "/s" is a rate: higher is better.

BEGIN { FS = OFS = "\t" }

$1 == "target" { targets[++target_count] = $0 }
$1 == "package" { package[$2] = $3 }
$1 == "failure" { failed[$2] = 1 }
$1 == "sample" {
    for (i = ++count[$2]; i > 1 && sorted[$2, i - 1] > $3 + 0; i--)
        sorted[$2, i] = sorted[$2, i - 1]
    sorted[$2, i] = $3 + 0
}

END {
    for (t = 1; t <= target_count; t++) {
        split(targets[t], field)
        check_target(field[2], field[3], field[4], field[5])
    }
}

function get_median(label,    n) {
    n = count[label]
    return n ? (sorted[label, int((n + 1) / 2)] + sorted[label, int(n / 2) + 1]) / 2 : ""
}

function format_cell(label,    value) {
    value = get_median(label)
    return value == "" ? label : sprintf("%s: %." (value < 100 ? 1 : 0) "f %s", label, value, unit)
}

function check_target(contender, kind, bound, peer,    a, b, speedup, ratio, target_text, met, result) {
    a = get_median(contender)
    b = get_median(peer)
    if (a && b)
        speedup = unit ~ /\/s$/ ? a / b : b / a

    if (kind == "under") {
        target_text = "at most " bound " " unit
        met = a <= bound + 0
    } else if (kind == "within") {
        target_text = "at most " bound " times the cost"
        ratio = speedup ? sprintf("%.2f times the cost", 1 / speedup) : ""
        met = speedup * bound >= 1
    } else {
        target_text = bound == "" ? "" : bound "x"
        ratio = speedup ? sprintf("%.2fx as fast", speedup) : ""
        met = speedup >= bound + 0
    }

    if (a == "" || contender in failed || peer in failed)
        result = "failed"
    else if (peer != "" && b == "")
        result = "no peer"
    else if (target_text != "")
        result = met ? "met" : "missed"

    printf "| %s | %s | %s | %s | %s | %s |\n", work, format_cell(contender), format_cell(peer), ratio, target_text, result
    print name, work, unit, contender, a, peer, b, speedup, target_text, result, package[peer] >>results
}
