// Renders templates with Go's own text/template and Sprig: cases as JSON in, results as JSON out.
package main

import (
	"encoding/json"
	"log"
	"os"
	"strings"
	"text/template"

	"github.com/Masterminds/sprig"
)

type Function struct {
	Name        string         `json:"name"`
	Description string         `json:"description"`
	Strict      bool           `json:"strict"`
	Parameters  map[string]any `json:"parameters"`
}

type Data struct {
	Input        string
	Content      string
	RoleName     string
	SystemPrompt string
	MessageIndex int
	LastMessage  bool
	Functions    []Function
	FunctionCall any
}

type Case struct {
	Template string
	Data     Data
}

// A template that fails gives nil.
func render(c Case) *string {
	parsed, err := template.New("case").Funcs(sprig.FuncMap()).Parse(c.Template)
	var out strings.Builder
	if err != nil || parsed.Execute(&out, c.Data) != nil {
		return nil
	}
	text := out.String()
	return &text
}

func main() {
	var cases []Case
	if err := json.NewDecoder(os.Stdin).Decode(&cases); err != nil {
		log.Fatal(err)
	}
	results := make([]*string, len(cases))
	for index, c := range cases {
		results[index] = render(c)
	}
	if err := json.NewEncoder(os.Stdout).Encode(results); err != nil {
		log.Fatal(err)
	}
}
