# Turns the lines that scripts/bench collects into a table. A line is one of:
#   count BURST WORKLOAD PROGRAM STYLE NS ROUNDS STOPS INSTRUCTIONS ALLOCATIONS
#   time  BURST WORKLOAD PROGRAM STYLE NS ROUNDS STOPS
# The time lines come fastest first. The workload "idle" is the stopwatch alone.

{ name = $2 " " $3 " " $4 " " $5 }

$1 == "count" {
    names[++name_count] = name
    stops[name] = $8 / $7
    round_instructions[name] = $9 / $7
    round_allocations[name] = $10 / $7
}

$1 == "time" { round_ns[name, ++runs[name]] = $6 }

function idle(name) { return int(name) " idle c single" }

function instructions(name) {
    return (round_instructions[name] - stops[name] * round_instructions[idle(name)]) / int(name)
}

function ns(name, rank) {
    return (round_ns[name, rank] - stops[name] * round_ns[idle(name), 1]) / int(name)
}

END {
    for (row = 1; row <= name_count; row++) {
        name = names[row]
        split(name, part, " ")
        if (part[2] == "idle") {
            printf "\nRounds of %d. Each figure is for one message, and each ratio is to the first row of its workload.\n\n", part[1]
            print "| Workload | Program              |    ns |  Ratio | Spread | Instructions |  Ratio | Allocations |"
            print "|----------|----------------------|------:|-------:|-------:|-------------:|-------:|------------:|"
            continue
        }
        # The first case of a workload, which is "c single" where C has one.
        if (!((part[1], part[2]) in first)) first[part[1], part[2]] = name
        baseline = first[part[1], part[2]]
        printf "| %-8s | %-20s ", part[2], part[3] " " part[4]
        if (runs[name] >= 3)
            printf "| %5.1f | %6.2f | %5.0f%% ", ns(name, 1), ns(name, 1) / ns(baseline, 1),
                100 * (ns(name, 3) / ns(name, 1) - 1)
        else
            printf "| %5s | %6s | %6s ", "", "", ""
        printf "| %12.0f | %6.2f | %11.3g |\n", instructions(name),
            instructions(name) / instructions(baseline), round_allocations[name] / part[1]
    }
}
