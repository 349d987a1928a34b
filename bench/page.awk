# Reads result records and then the performance page, and prints the page with new tables between its
# two markers. Writes the chart to the file named by `chart`. `caption` precedes the tables.

BEGIN {
    FS = "\t"
    NOISE_THRESHOLD = 0.95 # ratios vary by about 5% between runs
}

NR == FNR { merge_record(); next }
/^<!-- end of table -->$/ { replaced = replacing; replacing = 0 }
!replacing { print }
/^<!-- table, written by make bench -->$/ { replacing = 1; print_table(); print_slower_rows() }
END {
    if (!replaced) {
        print FILENAME ": the markers around the table are missing" >"/dev/stderr"
        exit 1
    }
    draw_chart()
}

# Adds the current record to its table line. Static and shared results share a line.
function merge_record(    key, n) {
    if (seen[$1, $4, $6]++)
        return
    key = $1 SUBSEP strip_linkage($4) SUBSEP strip_linkage($6)
    if (!(key in line)) {
        n = line[key] = ++lines
        title[n] = $2 (strip_linkage($4) == "" ? "" : " (" strip_linkage($4) ")")
        layer[n] = substr($1, 1, index($1, "/") - 1)
        unit[n] = $3
        peer[n] = strip_linkage($6)
        min_speedup[n] = $8
        # A peer with no package is a baseline from this repository, such as a bare epoll loop.
        has_external_peer[n] = $8 != "" && $11 != "-"
    }
    n = line[key]
    figures[n] = append_item(figures[n], format_number($5))
    ratio[n] = append_item(ratio[n], $8 == "" ? "" : sprintf($8 < 10 ? "%.2f" : "%.0f", $8))
    if (peer_values[n] != format_number($7))
        peer_values[n] = append_item(peer_values[n], format_number($7))
    if ($8 < min_speedup[n])
        min_speedup[n] = $8
}

function is_slower(n) {
    return has_external_peer[n] && min_speedup[n] < NOISE_THRESHOLD
}

function strip_linkage(label) {
    sub(/,? ?(static|shared),? ?/, "", label)
    return label
}

function append_item(list, item) {
    return list == "" ? item : list " / " item
}

function format_number(number,    text) {
    if (number == "")
        return ""
    text = sprintf(number < 100 ? "%.1f" : "%.0f", number)
    while (match(text, /[0-9][0-9][0-9][0-9](,|$)/))
        text = substr(text, 1, RSTART) "," substr(text, RSTART + 1)
    return text
}

function print_table(    n, is_same_title) {
    print caption "\n"
    print "| Workload | libst, static / shared | Peer | Ratio |"
    print "|---|--:|--:|--:|"
    for (n = 1; n <= lines; n++) {
        if (layer[n] != layer[n - 1])
            print "| **" layer[n] "** | | | |"
        is_same_title = title[n] == title[n - 1]
        # A line without a peer merges with the next one. The longer list includes the shorter.
        if (peer[n] == "" && title[n + 1] == title[n]) {
            n++
            if (index(figures[n - 1], figures[n]) == 1)
                figures[n] = figures[n - 1]
        }
        printf "| %s | %s |", is_same_title ? "" : title[n],
            is_same_title && index(figures[n - 1], figures[n]) == 1 ? "" : figures[n] " " unit[n]
        printf " %s | %s |\n", peer[n] == "" ? "" : peer[n] ": " peer_values[n], ratio[n]
    }
}

function print_slower_rows(    n, row_count) {
    print "\n### Where libst is behind a peer\n"
    for (n = 1; n <= lines; n++) {
        if (!is_slower(n))
            continue
        if (!row_count++)
            print "| Workload | Peer | Ratio |\n|---|---|--:|"
        printf "| %s | %s | %s |\n", title[n], peer[n], ratio[n]
    }
    if (!row_count)
        print "No ratio to a peer is below " NOISE_THRESHOLD "."
}

# Returns the x coordinate of `factor` on a logarithmic axis from 0.5 to 32.
function get_x_coordinate(factor) {
    factor = factor < 0.5 ? 0.5 : factor > 32 ? 32 : factor
    return 590 + 54 * log(factor) / log(2)
}

function draw_text(x, y, anchor, label) {
    gsub(/&/, "\\&amp;", label)
    gsub(/</, "\\&lt;", label)
    printf "<text x='%d' y='%d' text-anchor='%s'>%s</text>\n", x, y, anchor, label >chart
}

function draw_chart(    n, bars, factor, y, left, right) {
    for (n = 1; n <= lines; n++)
        bars += has_external_peer[n]
    printf "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 910 %d' font-size='12' " \
        "font-family='sans-serif'>\n<rect width='100%%' height='100%%' fill='white'/>\n",
        56 + 18 * bars >chart
    draw_text(455, 16, "middle", "Ratio to the peer, for the slower of the static and shared " \
        "libraries. Higher is better; orange is behind.")
    for (factor = 0.5; factor <= 32; factor *= 2) {
        printf "<path d='M%d 42v%d' stroke='%s'/>\n", get_x_coordinate(factor), 18 * bars + 4,
            factor == 1 ? "black" : "#ddd" >chart
        draw_text(get_x_coordinate(factor), 38, "middle", factor)
    }
    y = 46
    for (n = 1; n <= lines; n++) {
        if (!has_external_peer[n])
            continue
        left = get_x_coordinate(min_speedup[n] < 1 ? min_speedup[n] : 1)
        right = get_x_coordinate(min_speedup[n] < 1 ? 1 : min_speedup[n])
        draw_text(528, y + 11, "end", title[n] " | " peer[n])
        printf "<rect x='%d' y='%d' width='%d' height='13' fill='%s'/>\n", left, y,
            right - left + 1, is_slower(n) ? "#d9822b" : "#2b6cb0" >chart
        draw_text(right + 5, y + 11, "start", sprintf("%.2f", min_speedup[n]))
        y += 18
    }
    print "</svg>" >chart
}
